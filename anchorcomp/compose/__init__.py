"""Generation with a trained adapter: `attach`, `Artist` and the parts of `anchorcomp draw`."""
