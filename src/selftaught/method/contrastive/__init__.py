"""Methods that pull an image's views together and push other images away."""
