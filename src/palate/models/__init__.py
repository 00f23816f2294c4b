"""The model protocols, the registry, and one subpackage per algorithm."""
