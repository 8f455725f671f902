"""Whether a site records a column in another unit or coding than the study means."""
