"""A web page that generates images with one adapter, served by Gradio."""
