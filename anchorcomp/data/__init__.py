"""Reading photos, captions and annotations, and rendering synthetic scenes."""
