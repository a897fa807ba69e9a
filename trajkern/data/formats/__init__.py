"""Hands each image format to a library that gives what Pillow's plain decoding would drop or refuse."""
