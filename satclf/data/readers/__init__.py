"""One reader per format. Each returns `Records`, and none decodes an image."""
