"""The model file and its codecs."""
