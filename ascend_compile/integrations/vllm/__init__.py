def cpu_platform(): return None
def register(): pass
