"""The conventions of Hugging Face models. Importing this package does not import transformers."""
