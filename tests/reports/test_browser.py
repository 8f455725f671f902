"""The report in a real browser."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from surlon.reports.page import write_report

OFFLINE = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


@pytest.fixture(scope="module")
def browser(summary, tmp_path_factory):
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    folder = tmp_path_factory.mktemp("browser")
    write_report(summary, folder / "report.html")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in (*OFFLINE, *as_root, f"--user-data-dir={folder / 'profile'}"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        # Chromium's own start page may complain of the network. Reading the log empties it.
        opened.get("about:blank")
        opened.get_log("browser")
        opened.get((folder / "report.html").as_uri())
        yield opened


def test_every_chart_draws_and_nothing_is_fetched(browser):
    widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 11
    assert min(widths) > 200
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


def test_it_leads_with_the_verdict(browser):
    headline = browser.find_element(By.CSS_SELECTOR, "main > :first-child h2")
    assert headline.text.startswith("This model tells higher-risk from lower-risk patients")
    assert headline.rect["y"] < 300


def test_names_stay_text(browser, summary):
    text = browser.find_element(By.TAG_NAME, "body").text
    assert browser.title == summary.study.name
    assert all(name in text for name in (*summary.sites, *summary.notes, "<i>0.01</i>"))
    assert any("<b>network</b>" in image.get_attribute("alt") for image in browser.find_elements(By.TAG_NAME, "img"))
    assert browser.find_elements(By.TAG_NAME, "script") == []


def test_more_metrics_open_on_a_click(browser, summary):
    details = browser.find_element(By.XPATH, "//details[summary = 'Other metrics']")
    figure = f"{summary.evaluation.find('uno_c', 6, 24).value:.3f}"
    assert figure not in details.text
    details.find_element(By.TAG_NAME, "summary").click()
    assert figure in details.text


@pytest.mark.parametrize("width", [375, 1280])
def test_the_page_never_scrolls_sideways(browser, width):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
