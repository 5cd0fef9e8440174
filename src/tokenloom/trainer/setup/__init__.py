"""What happens once before the first step: resolving the settings, and finding where to start."""
