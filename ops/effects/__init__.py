"""What happens to whole stored images between two stages: colour changes, warps and sharpening."""
