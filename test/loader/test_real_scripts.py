"""Well-known training scripts get stock's batches."""

from loader.real_scripts import SCRIPTS
from support import DATA, ParityCase, compare


class RealScriptsTest(ParityCase):
    def test_each_gives_stocks_batches(self):
        for name, (make_loader, operation) in SCRIPTS.items():
            with self.subTest(name):
                compare(lambda make=make_loader: list(make(DATA)), [operation])
