"""Learning from frozen features in closed form: adapting an encoder to a pool of images, and spreading labels."""
