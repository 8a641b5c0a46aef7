"""Other projects' options and tensor names, mapped to ours."""
