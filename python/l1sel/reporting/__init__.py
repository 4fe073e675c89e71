"""Result records, and the text, plots and files that present them."""
