"""What several packages share: files, devices, processes, messages, tables and plots."""
