"""Conventions of model libraries, with one package for each library."""
