"""The megaroll command with few samples in flight, so that a short input needs many refills."""

if __name__ == "__main__":
    from megaroll.cli import batch_job, main
    from megaroll.engines import core
    from megaroll.engines.frontend.intake import Intake

    Intake.window = 16
    batch_job.ROWS_PER_CHUNK = 7
    core._REPORT_SECONDS = 0  # so that prompts are added while others run
    main()
