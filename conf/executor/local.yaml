# Every stage runs in this process.
name: local
