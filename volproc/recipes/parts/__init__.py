"""What recipes share, and what is asked of them."""
