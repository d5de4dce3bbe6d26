"""What runs in a rank. The site's interpreter may run it, so it keeps to Python 3.8 and its standard library."""
