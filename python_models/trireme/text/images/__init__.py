"""Images in a prompt: reading their files, and giving each its tokens."""
