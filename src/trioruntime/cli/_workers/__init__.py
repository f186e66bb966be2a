"""`trioruntime run --workers` and `--reload`: a parent process, and the workers that it starts.

The parent never imports the user's code. It shares two socket pairs with each worker.

- On the *lifeline* the worker reports its progress, and the parent asks it to stop. The worker also
  stops when the lifeline closes, which is how it learns that the parent was killed.
- Through the *door* either side makes a call, by passing the other a new socket for that call.
"""
