"""What the commands do, one file each, with the parts that they share."""
