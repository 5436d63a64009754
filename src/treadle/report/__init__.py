"""What a run says: console, metrics file, trackers and the HTML report."""
