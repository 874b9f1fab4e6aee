"""Methods that learn by predicting labels which the images themselves supply, such as their rotation."""
