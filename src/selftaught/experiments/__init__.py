"""Studies: declarations of settings to vary, and the judging of what a paper found against the scores here."""
