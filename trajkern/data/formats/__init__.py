"""Gets from each image format what Pillow's plain decoding would drop or refuse."""
