"""Three real sites in this process, of which the first may record something otherwise."""

import tomllib

import numpy as np
import pandas as pd

import surlon
from disclosure.test_at_a_site import Sites
from surlon_client.status import site_status
from surlon_sim.loopback import edit_toml


def study_of(**tables):
    data = {"patient": "id", "time": "days", "event": "died", "time_unit": "days"}
    data["numeric"] = ["age", "creatinine", "male"]
    given = {"data": data, "model": {"kind": "cox"}, "prediction": {"landmarks": [0], "horizons": [365]}}
    return surlon.load_study(given).with_settings(**tables)


def cohort(patients=240, seed=0):
    random = np.random.default_rng(seed)
    age, creatinine = random.normal(70, 8, patients).round(), random.lognormal(4.4, 0.3, patients).round()
    death, end = random.exponential(6000 * np.exp((70 - age) / 16)), random.uniform(700, 1500, patients)
    table = pd.DataFrame({"id": np.arange(patients), "age": age, "creatinine": creatinine})
    return table.assign(
        male=random.integers(2, size=patients), days=np.ceil(np.minimum(death, end)), died=1 * (death < end)
    )


def at_first_site(table, column, change):
    return table.assign(**{column: table[column].where(table["id"] % 3 > 0, change(table[column]))})


def set_data(site, **settings):
    given = tomllib.loads(site.settings_file.read_text())["data"]["main"]
    edit_toml(site.settings_file, data={"main": given | settings})


class UnlikeSites(Sites):
    def set(self, **settings):
        set_data(self.folders.sites["a"], **settings)

    def resume(self, study):
        self.runs -= 1
        return self.run(study)

    def status(self, name="a"):
        return " ".join(str(site_status(self.folders.sites[name].path)).split())
