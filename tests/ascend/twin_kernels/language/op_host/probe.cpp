// Only the kernel's text is checked.
