"""The blind study: the page for raters, their responses, and the statistics of those responses."""
