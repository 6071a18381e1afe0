"""The audit's false-negative rate, without verdicts and with 200, beside the true one."""

from arms import create_judge
from cases import FAMILIES, load_case
from common import create_parser, print_result, to_pairs
from quality import STATIC_MODEL, create_model_factory

from st_hardneg import audit


def main():
    parser = create_parser(__doc__, [case for cases in FAMILIES.values() for case in cases])
    parser.add_argument("--model", default=STATIC_MODEL)
    args = parser.parse_args()
    model = create_model_factory(args.model, 128)()
    for name in args.sets:
        data = load_case(args.data, name, model)
        arguments = model, data.pairs(), data.corpus
        uncalibrated = audit(*arguments, show_progress_bar=False).findings
        calibrated = audit(
            *arguments, calibration=create_judge(data, 0), full_labels=to_pairs(data.full), show_progress_bar=False
        ).findings
        rate, low, high = calibrated.calibrated_rate
        print_result(
            set=name,
            true=calibrated.true_rate,
            level=uncalibrated.level,
            by_ranks=uncalibrated.estimated_rate,
            rate=rate,
            low=low,
            high=high,
        )


if __name__ == "__main__":
    main()
