//! Tests `colltune report`, rendering the page in headless Chromium.

use std::fmt::Write;
use std::os::unix::fs::MetadataExt;

use crate::support::{CommandAssert, TestDirectory};

const HEADER: &str =
    "collective,algorithm,nodes,ranks_per_node,bytes,arrival,latency_us,energy_j,share_of_bound\n";

/// `fast_name` is twice as fast as the default in allreduce, and equal in bcast. `scale(row_index)`
/// multiplies each latency.
fn format_results(fast_name: &str, scale: impl Fn(usize) -> f64) -> String {
    let mut text = HEADER.to_owned();
    let rows = itertools::iproduct!(
        ["allreduce", "bcast"],
        ["default", fast_name],
        [2, 8],
        ["balanced", "one-late:1ms"],
        [8, 64, 4096]
    );
    for (row_index, (collective, algorithm, node_count, arrival, bytes)) in rows.enumerate() {
        let speedup = if (collective, algorithm) == ("allreduce", fast_name) {
            2.0
        } else {
            1.0
        };
        let latency_us = f64::from(node_count * bytes) / speedup * scale(row_index);
        writeln!(
            text,
            "{collective},{algorithm},{node_count},1,{bytes},{arrival},{latency_us},0.5,0.25"
        )
        .unwrap();
    }
    text
}

/// Returns the DOM after the page's script and then `actions` have run. `actions` can call `emit`
/// to append an `<output>` element.
fn render_in_browser(directory: &TestDirectory, actions: &str) -> String {
    let page = directory.read("report.html");
    let emit_function =
        "const emit = (value) => document.body.append(html('output', {}, String(value)));";
    let page = directory.write(
        "scripted.html",
        format!("{page}<script>{emit_function}{actions}</script>"),
    );
    let chromium = which::which("chromium").or(which::which("chromium-browser"));
    let mut browser = directory.command(chromium.expect("this test needs Chromium"));
    browser.args([
        "--headless",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-quic",
        "--no-first-run",
        "--disable-sync",
    ]);
    browser.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--user-data-dir=profile",
        "--dump-dom",
    ]);
    let is_root = page.metadata().unwrap().uid() == 0;
    browser
        .args(is_root.then_some("--no-sandbox"))
        .arg(&page)
        .assert_success()
        .stdout
}

#[test]
fn report_shows_headline_and_plots_follow_the_filters() {
    let directory = TestDirectory::default();
    let markup_name = "</script><b>quick</b>";
    directory.write(
        "r.csv",
        format_results(markup_name, |_| 1.0) + "bcast,hung,2,1,8,balanced,,,\n",
    );
    directory.colltune("report r.csv").assert_success();
    let page = render_in_browser(
        &directory,
        "emit([...document.querySelectorAll('figure')].map((figure) => figure.id));
         emit(document.querySelector('#values tr:nth-child(2)').innerText);
         for (const [name, index] of [['collective', 1], ['layout', 0], ['bytes', 0]]) {
           const menu = document.querySelector(`select[name=${name}]`);
           menu.selectedIndex = index;
           menu.onchange();
         }
         emit(document.querySelector('#latency title').textContent.split('\\n').join(';').replace(/^.*: /, ''));
         emit(document.querySelectorAll('b').length + ' elements from names');
         URL.createObjectURL = (file) => (emit(file.type), '#');
         document.querySelector('#winners button').onclick();",
    );
    for expected in [
        "<span id=\"speedup\">1.41x</span>",
        "<output>latency,bandwidth,winners,scaling,arrivals,energy,bound</output>",
        "&lt;b&gt;quick&lt;/b&gt;\t16384\t0.5\t0.25\t2.00x</output>",
        "<output>8 B on 2x1, balanced;latency 16 µs;energy 0.5 J;25% of the bound</output>",
        "<output>0 elements from names</output>",
        "<output>image/svg+xml</output>",
        "1 of 49 rows have no latency",
    ] {
        assert!(
            page.contains(expected),
            "no {expected} in {}",
            &page[page.rfind("</script>").unwrap()..]
        );
    }
    assert!(!directory.read("report.html").contains(" src="));
}

#[test]
fn tune_writes_report_with_confirmed_speedup_and_simulation_warning() {
    let directory = TestDirectory::default();
    directory.write(
        "s.toml",
        "collectives = ['allreduce']\nnodes = [12]\nranks_per_node = [1]\nbytes = ['1KiB', '1MiB']",
    );
    let stdout = directory
        .colltune("tune s.toml --site nurion --out out")
        .assert_success()
        .stdout;
    let overall = stdout
        .lines()
        .find(|line| line.contains("geometric mean"))
        .unwrap();
    let speedup = overall.split_whitespace().nth(1).unwrap();
    let page = directory.read("out/report.html");
    assert!(
        page.contains(&format!("\"speedup\">{speedup}<"))
            && page.contains("Simulated: these results")
    );
    directory.colltune("report out").assert_success();
    assert_eq!(directory.read("out/report.html"), page);
}

#[test]
fn report_subsamples_large_sweep_to_under_five_megabytes() {
    let directory = TestDirectory::default();
    let mut text = HEADER.to_owned();
    for (node_count, bytes, algorithm) in
        itertools::iproduct!(1..=150, 1..=150, ["default", "a", "b", "c", "d", "e"])
    {
        let latency_us = 1000.0 * f64::from(node_count + bytes).sqrt() / algorithm.len() as f64;
        writeln!(
            text,
            "allreduce,{algorithm},{node_count},1,{bytes},,{latency_us},{latency_us},0.123456"
        )
        .unwrap();
    }
    directory.write("r.csv", text);
    directory.colltune("report r.csv").assert_success();
    let page = directory.read("report.html");
    assert!(
        page.len() < 5_000_000
            && page.contains("of the 22500 cells")
            && page.contains("over 22500 cells")
    );
}
