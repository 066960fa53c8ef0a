"""The web page of `ilm serve`."""
