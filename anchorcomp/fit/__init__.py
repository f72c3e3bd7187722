"""`anchorcomp fit`: a horizon adapter in minutes, from the stages with a short recipe."""
