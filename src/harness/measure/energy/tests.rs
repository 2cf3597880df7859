use super::counter::CounterKind;
use super::*;
use crate::util::files::write_atomically;

fn create_sysfs(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    root
}

fn add_zone(root: &Path, directory: &str, name: &str, energy: &str) {
    let zone = root.join("class/powercap").join(directory);
    write_atomically(&zone.join("name"), name).unwrap();
    write_atomically(&zone.join("energy_uj"), energy).unwrap();
}

/// A GPU that draws 50 W.
fn create_mock_gpu() -> Vec<EnergyCounter> {
    let start = Instant::now();
    vec![EnergyCounter {
        name: "GPU".into(),
        kind: CounterKind::Cumulative { range: None },
        scale: 1e-6,
        is_optional: false,
        read: Box::new(move || Ok(start.elapsed().as_micros() as u64 * 50)),
    }]
}

/// Returns the first token of each detected counter's name.
fn list_detected_counters(root: &Path) -> String {
    let names = PowerMeter::detect_in(root, create_mock_gpu)
        .unwrap()
        .counter_names();
    (names.iter().filter_map(|name| name.split(' ').next())).join(" ")
}

#[test]
fn detect_counts_overlapping_rapl_zones_once() {
    let root = create_sysfs(&[]);
    for (directory, name) in [
        ("intel-rapl:0", "package-0"),
        ("intel-rapl:0/intel-rapl:0:1", "dram"),
        ("intel-rapl:0:0", "core"),
        ("intel-rapl:0:1", "dram"),
        ("intel-rapl:1", "psys"),
        ("intel-rapl:2", "package-1"),
        ("intel-rapl/intel-rapl:2", "package-1"),
        ("intel-rapl-mmio:0", "package-0"),
    ] {
        add_zone(root.path(), directory, name, "5\n");
    }
    assert_eq!(
        list_detected_counters(root.path()),
        "package-0 package-1 dram GPU"
    );
}

#[test]
fn detect_uses_only_the_preferred_source() {
    let files = [
        ("class/hwmon/hwmon0/device/name", "power_meter\n"),
        ("class/hwmon/hwmon0/device/power1_average", "100000000\n"),
        ("class/hwmon/hwmon1/name", "amd_energy\n"),
        ("class/hwmon/hwmon1/energy1_input", "1\n"),
        ("class/hwmon/hwmon1/energy1_label", "Ecore000\n"),
        ("class/hwmon/hwmon1/energy2_input", "2\n"),
        ("class/hwmon/hwmon1/energy2_label", "Esocket0\n"),
        ("class/hwmon/hwmon1/energy10_input", "2\n"),
        ("class/hwmon/hwmon1/energy10_label", "Esocket1\n"),
        ("cray/pm_counters/cpu_energy", "90 J 1700000000000000 us\n"),
        ("cray/pm_counters/energy", "123456 J 1700000000000000 us\n"),
    ];
    assert_eq!(
        list_detected_counters(create_sysfs(&files[..2]).path()),
        "power_meter"
    );
    assert_eq!(
        list_detected_counters(create_sysfs(&files[..9]).path()),
        "Esocket0 Esocket1 GPU"
    );
    assert_eq!(list_detected_counters(create_sysfs(&files).path()), "node");
}

#[test]
fn detect_rejects_partially_readable_packages() {
    let root = create_sysfs(&[]);
    add_zone(root.path(), "intel-rapl:0", "package-0", "5");
    add_zone(root.path(), "intel-rapl:1", "package-1", "");
    let failure = PowerMeter::detect_in(root.path(), Vec::new).err().unwrap();
    let failure = failure.to_string();
    assert!(failure.contains("intel-rapl:1/energy_uj") && failure.contains("udev"));

    let meter = PowerMeter::detect_in(root.path(), create_mock_gpu).unwrap();
    assert!(meter.coverage_warning().unwrap().contains("GPUs' alone"));
}

#[test]
fn measure_power_drops_inactive_dram_zone() {
    let root = create_sysfs(&[("dram", "0")]);
    let dram = EnergyCounter::from_file(
        "dram",
        root.path().join("dram"),
        CounterKind::Cumulative { range: None },
        1e-6,
    );
    let mut meter = PowerMeter::detect_in(root.path(), create_mock_gpu).unwrap();
    meter.counters.push(EnergyCounter {
        is_optional: true,
        ..dram
    });
    let watts = meter.measure_power(Duration::ZERO, |enough| {
        while !enough() {
            thread::sleep(POLL_PERIOD);
        }
    });
    assert!((watts.unwrap() - 50.0).abs() < 2.5);
    assert_eq!(meter.counter_names(), ["GPU"]);
}

/// Adds `class/hwmon/hwmonINDEX`, with the given names and contents of files.
fn add_chip(root: &Path, index: usize, files: &[(&str, &str)]) {
    for (name, contents) in files {
        write_atomically(
            &root.join(format!("class/hwmon/hwmon{index}/{name}")),
            contents,
        )
        .unwrap();
    }
}

fn add_acpi_meter(root: &Path, index: usize, domain: &str, interval_ms: &str) {
    let files = [
        ("device/name", "power_meter"),
        ("device/power1_average", "100000000"),
        ("device/power1_oem_info", domain),
        ("device/power1_average_interval", interval_ms),
    ];
    add_chip(root, index, &files);
}

fn get_failure(root: &Path) -> String {
    PowerMeter::detect_in(root, Vec::new)
        .err()
        .unwrap()
        .to_string()
}

#[test]
fn detect_counts_mirrored_dies_once() {
    let root = create_sysfs(&[]);
    for (index, (name, energy)) in [
        ("package-0-die-0", "500"),
        ("package-0-die-1", "500"),
        ("package-1-die-0", "500"),
        ("package-1-die-1", "700"),
    ]
    .into_iter()
    .enumerate()
    {
        add_zone(root.path(), &format!("intel-rapl:{index}"), name, energy);
    }
    assert_eq!(
        list_detected_counters(root.path()),
        "package-0-die-0 package-1-die-0 package-1-die-1 GPU"
    );
}

#[test]
fn detect_rejects_slow_and_ambiguous_acpi_meters() {
    let root = create_sysfs(&[]);
    add_acpi_meter(root.path(), 0, "", "300000");
    assert!(get_failure(root.path()).contains("interval of 300 s"));
    add_acpi_meter(root.path(), 0, "", "100");
    assert_eq!(list_detected_counters(root.path()), "power_meter");
    add_acpi_meter(root.path(), 1, "", "100");
    assert!(get_failure(root.path()).contains("2 ACPI power meters"));
}

#[test]
fn detect_uses_outermost_meter_of_each_grace_socket() {
    for (domains, expected) in [
        (
            &["CPU", "Module", "Grace", "SysIO"][..],
            &["hwmon1/", "hwmon5/"][..],
        ),
        (&["CPU", "Grace", "SysIO"], &["hwmon1/", "hwmon4/", "GPU"]),
    ] {
        let root = create_sysfs(&[]);
        for (index, (socket, domain)) in (0..2).cartesian_product(domains).enumerate() {
            add_acpi_meter(
                root.path(),
                index,
                &format!("{domain} Power Socket {socket}"),
                "50",
            );
        }
        let names = PowerMeter::detect_in(root.path(), create_mock_gpu)
            .unwrap()
            .counter_names();
        for (name, expected) in names.iter().zip_eq(expected) {
            assert!(name.contains(expected), "{names:?}");
        }
    }
}

#[test]
fn detect_counts_intel_gpu_once_and_warns_about_coverage() {
    let root = create_sysfs(&[]);
    add_zone(root.path(), "intel-rapl:0", "package-0", "");
    add_chip(root.path(), 0, &[("name", "i915"), ("energy1_input", "30")]);
    add_chip(
        root.path(),
        1,
        &[("name", "i915_gt0"), ("energy1_input", "25")],
    );
    let get_warning = || {
        PowerMeter::detect_in(root.path(), Vec::new)
            .unwrap()
            .coverage_warning
            .unwrap()
    };
    assert_eq!(list_detected_counters(root.path()), "i915 GPU");
    assert!(get_warning().starts_with(GPU_ONLY_ENERGY_NOTE) && get_warning().contains("udev"));

    add_chip(
        root.path(),
        2,
        &[("name", "ina238"), ("energy1_input", "9")],
    );
    assert!(get_warning().contains("may not cover the node") && get_warning().contains("udev"));

    add_zone(root.path(), "intel-rapl:0", "package-0", "5");
    assert_eq!(list_detected_counters(root.path()), "package-0 i915 GPU");
}
