"""Why a model gives one patient the risk that it does. All of it runs at the site."""
