"""The HTML pages that report on runs and studies."""
