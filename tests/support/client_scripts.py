"""Sources for `run_script`, for a service or a cluster. Their argument is the repr of the clients' arguments."""

FORK_SCRIPT = """
    import ast, warnings
    from persist.clients import Consumer, Producer

    warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
    arguments = ast.literal_eval(sys.argv[1])
    with Consumer(**arguments) as consumer, Producer(**arguments) as producer:
        producer.push(np.ones(3))
        borrowed = consumer.receive(10, copy=False).projections
        expected = borrowed.copy()
        if os.fork() == 0:
            assert np.array_equal(borrowed, expected)
            for call in lambda: producer.push(np.zeros(3)), producer.flush, consumer.receive, consumer.__next__:
                try:
                    call()
                except persist.Closed as error:
                    assert "a forked process cannot use its parent's" in str(error)
                else:
                    raise AssertionError(f"{call} succeeded in the child")
            assert repr(producer).endswith("inherited by a fork>")
            producer.close()
            sys.exit()  # runs `__exit__`, the exit hooks and the finalizers
        assert os.wait()[1] == 0
        producer.push(np.ones(3))
        block = consumer.receive(10)
        assert block.first == 1 and np.array_equal(block.projections, expected)
    print("ok")
"""

DAEMON_THREADS_SCRIPT = """
    import ast, threading
    from persist.clients import Consumer, Producer

    arguments = ast.literal_eval(sys.argv[1])
    started = threading.Semaphore(0)

    def push_forever():
        with Producer(**arguments) as producer:
            started.release()
            while True:
                producer.push(np.ones(3), timeout=None)

    def receive_forever(on_lag):
        consumer = Consumer(**arguments, on_lag=on_lag)
        consumer.receive()
        started.release()
        for block in consumer:
            pass

    threading.Thread(target=push_forever, daemon=True).start()
    for on_lag in "block", "drop":
        threading.Thread(target=receive_forever, args=[on_lag], daemon=True).start()
    for _ in range(3):
        assert started.acquire(timeout=30)
"""
