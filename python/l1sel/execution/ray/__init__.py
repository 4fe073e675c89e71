"""An executor on a Ray cluster. Importing its modules needs the extra `ray`."""
