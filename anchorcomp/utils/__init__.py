"""Errors, file I/O, progress, devices, downloads and image rendering."""
