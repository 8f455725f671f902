"""What every layer uses: errors, bundles, settings files, devices and the terminal."""
