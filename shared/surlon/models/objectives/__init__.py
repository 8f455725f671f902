"""Each loss as sums over patients, with the forecast that it gives."""
