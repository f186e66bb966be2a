"""Django's settings hold for a whole process, so each test here runs `project` in another one."""

collect_ignore = ["project"]
