"""One `ModelFamily` module per kind of model: how it is fitted, updated, loaded and scored."""
