"""Hash source code, and record the files and libraries that it reads. No module here imports torch."""
