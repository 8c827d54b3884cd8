//! `kvrope bench` and `kvrope report`, as a user runs them.
#![cfg(feature = "cli")]

use std::collections::HashSet;
use std::process::Command;

use kvrope::Backend;
use kvrope::bench::{self, Report, Run};
use serde_json::{Value, json};

struct Ran {
    code: i32,
    stdout: String,
    stderr: String,
}

/// Runs the command in a folder that holds `files`.
fn kvrope(arguments: &str, files: &[(&str, &[u8])]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        std::fs::write(folder.path().join(name), bytes).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvrope"));
    let output = command.args(arguments.split(' ')).current_dir(&folder).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    Ran { code: output.status.code().unwrap(), stdout, stderr }
}

fn bench_cpu(arguments: &str, files: &[(&str, &[u8])]) -> Run {
    let ran = kvrope(&format!("bench --backend cpu --json --memory 1 {arguments}"), files);
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    Report::from_json(&ran.stdout).unwrap().runs.remove(0)
}

fn names(run: &Run) -> Vec<&str> {
    run.workloads.iter().map(|workload| workload.name.as_str()).collect()
}

#[track_caller]
fn assert_refused(ran: Ran, message: &str) {
    assert_eq!((ran.code, ran.stdout.as_str()), (2, ""), "{}", ran.stderr);
    assert!(ran.stderr.contains(message), "no {message:?} in {}", ran.stderr);
}

#[test]
fn standard_workloads_have_names_of_their_own() {
    let workloads = bench::standard();
    let names: HashSet<_> = workloads.iter().map(ToString::to_string).collect();
    assert_eq!(names.len(), workloads.len());
}

#[test]
fn bytes_are_each_value_once_in_and_once_out() {
    let run = bench_cpu("--filter append_kv/f32-q8_0/1t,append_kv/f32-f16/unfused/1t,set/", &[]);
    let bytes = |name| run.workloads.iter().find(|timed| timed.name == name).unwrap().bytes;
    let (q, kv, indices) = (32 * 128, 2 * 8 * 128, 4 + 8);
    assert_eq!(bytes("append_kv/f32-q8_0/1t"), q * 8 + kv * 4 + kv / 32 * 34 + indices);
    assert_eq!(bytes("append_kv/f32-f16/unfused/1t"), q * 8 + kv * 6 + indices);
    assert_eq!(bytes("set/f32-f32/copying/128x128"), 128 * 128 * 8);
    assert_eq!(bytes("set/f32-f32/in-place/256x256"), 256 * 128 * 8);
}

#[test]
fn reads_and_moves_count_their_tokens_and_not_their_caches() {
    let run = bench_cpu("--filter read_kv/q4_0-f16/1t,move_kv/q8_0-q8_0/pages/16t,deltas/1t", &[]);
    let bytes = Vec::from_iter(run.workloads.iter().map(|timed| timed.bytes));
    let (blocks, index, delta) = (2 * 8 * 4, 8, 4);
    let reads = [blocks * (18 + 64) + index, blocks * (34 + 64) + index + delta];
    assert_eq!(bytes, [reads[0], reads[1], 2 * (16 * blocks * 34 + index)]);
}

#[test]
fn presets_count_their_scales_and_a_table_only_its_rows() {
    let run = bench_cpu("--filter cos-sin/1t,deepseek_v32/1t,mxfp4/1t", &[]);
    let bytes = Vec::from_iter(run.workloads.iter().map(|timed| timed.bytes));
    let (latent, mx, position, index) = (576 * 2 + 656, 2 * 8 * 4 * (64 + 17), 4, 8);
    let writes = [48 * 128 * 4 + 128 * 2, latent, mx].map(|bytes| bytes + position + index);
    assert_eq!(bytes, [&writes[..], &[latent + index, mx + index]].concat());
}

#[test]
#[cfg(feature = "cuda")]
fn source_prints_each_kernel_of_a_workload_or_one_of_them() {
    let entries = |arguments: &str| {
        let ran = kvrope(&format!("source {arguments}"), &[]);
        assert_eq!(ran.code, 0, "{}", ran.stderr);
        let families = ran.stdout.lines().filter_map(|line| line.strip_prefix("#define KV_"));
        let is_family = |word: &&str| ["COPY", "TRANSPOSE", "HEADS", "STRIDED"].contains(word);
        Vec::from_iter(families.filter(is_family)).join(" ")
    };
    assert_eq!(entries("rope_set_rows/f32-f16/unfused/512t"), "HEADS COPY");
    assert_eq!(entries("rope_set_rows/f32-f16/unfused/64t --kernel 2"), "COPY");
    assert_eq!(entries("append_kv/bf16-bf16/32x8x6-neox6/1t --head-size 6"), "STRIDED");
    assert_refused(kvrope("source read_kv/f16-f16/1t --kernel 2", &[]), "is number 1");
    assert_refused(kvrope("source read_kv/f16-f16/1t --backend cpu", &[]), "only cuda and wgpu");
    assert_refused(kvrope("source read_kv", &[]), "read_kv/q8_0-f16/16384t");
}

#[test]
#[cfg(feature = "wgpu")]
fn source_prints_valid_wgsl() {
    for workload in ["cpy/f16-f16/transposed/8192x8192", "append_kv/f32-q8_0/hadamard/1t"] {
        let text = kvrope(&format!("source {workload} --backend wgpu --kernel 1"), &[]).stdout;
        let module = naga::front::wgsl::parse_str(&text).unwrap();
        let mut validator = naga::valid::Validator::new(<_>::default(), <_>::default());
        validator.validate(&module).unwrap();
        assert_eq!(module.entry_points.len(), 1, "{workload}");
    }
}

#[test]
fn workloads_shrink_to_fit_and_each_size_runs_once() {
    let run = bench_cpu("--filter rope_set_rows/f32-f16/4096t,rope_set_rows/f32-f16/512t", &[]);
    assert_eq!(names(&run), ["rope_set_rows/f32-f16/64t"]);
    assert_eq!(names(&bench_cpu("--filter rope_set_rows/f32-f16/64t", &[])), names(&run));
}

#[test]
fn every_device_gets_a_table_and_a_software_one_only_when_asked_for() {
    let flags = "bench --memory 1 --filter append_kv/f32-q4_0/1t,/transposed/";
    let survey = kvrope::Device::survey();
    for (extra, takes_software) in [("", false), (" --software", true)] {
        let ran = kvrope(&format!("{flags}{extra}"), &[]);
        assert_eq!(ran.code, 0, "{}", ran.stderr);
        for info in survey.devices() {
            let is_timed = match info.backend() {
                Backend::Reference => false,
                backend => backend == Backend::Cpu || info.kind().is_gpu() || takes_software,
            };
            let heading = format!("{}: {} (", info.backend(), info.name());
            assert_eq!(ran.stdout.contains(&heading), is_timed, "{info}: {}", ran.stdout);
        }
        let is_required = |backend: &&Backend| kvrope::conformance::is_required(backend);
        let required = Backend::ALL.iter().filter(is_required).filter(|_| takes_software);
        for backend in required.chain([&Backend::Cpu]) {
            assert!(ran.stdout.contains(&format!("{backend}: ")), "{}{}", ran.stdout, ran.stderr);
        }
        let tables = ran.stdout.matches("copying at").count();
        assert_eq!(ran.stdout.matches("\nappend_kv/f32-q4_0/1t").count(), tables);
        assert_eq!(ran.stdout.matches("µs a layer, in append_kv/f32-q4_0/1t").count(), tables);
        assert_eq!(ran.stdout.matches("shrunk\n").count(), 3 * tables);
        assert_eq!(ran.stderr.matches("workloads of 8192x8192 ran smaller").count(), tables);
        assert!(ran.stdout.lines().last().unwrap().starts_with("Use "), "{}", ran.stdout);
    }
}

#[test]
fn a_shape_comes_from_flags_or_a_config() {
    let flags = "--heads 6 --kv-heads 2 --head-size 96 --rope-dims 32 --cache q4_1 --tokens 3";
    let stem = "append_kv/bf16-q4_1/6x2x96-neox32";
    assert_eq!(names(&bench_cpu(flags, &[])), [format!("{stem}/3t"), format!("{stem}/unfused/3t")]);

    let config = br#"{"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9,
        "num_key_value_heads": 3}"#;
    let run = bench_cpu("--config c.json --rope-mode normal --tokens 2", &[("c.json", config)]);
    assert_eq!(names(&run)[0], "append_kv/bf16-bf16/9x3x64-normal64/2t");
}

#[test]
fn a_config_gives_the_whole_row() {
    let latent = json!({"model_type": "deepseek_v3", "num_attention_heads": 2});
    let shared = json!({"model_type": "deepseek_v4", "num_attention_heads": 2});
    let narrow = json!({"model_type": "mimo_v2_flash", "num_attention_heads": 4});
    for (config, layer_type, shape, elements) in [
        (latent, "any", "2x1x64+512-normal64", 2 * 64 + 576),
        (shared, "main", "2x1x64+448-normal64", 2 * 64 + 512),
        (narrow, "full_attention", "4x4x192v128-neox64", 4 * (192 + 192 + 128)),
    ] {
        let flags = format!("--config c.json --layer-type {layer_type} --tokens 1");
        let run = bench_cpu(&flags, &[("c.json", config.to_string().as_bytes())]);
        assert_eq!(names(&run)[0], format!("append_kv/bf16-bf16/{shape}/1t"));
        // Two bytes in and two out for each element, and a few for the position and the row.
        assert_eq!(run.workloads[0].bytes / 16, elements / 4, "{shape}");
    }
}

#[test]
fn a_config_that_leaves_a_choice_names_the_flag() {
    for (family, flag) in [("my_model", "--rope-mode"), ("gemma3_text", "--layer-type")] {
        let config = json!({
            "model_type": family, "hidden_size": 64, "num_attention_heads": 1, "rope_theta": 1e6,
        });
        let config = config.to_string();
        assert_refused(kvrope("bench --config c.json", &[("c.json", config.as_bytes())]), flag);
    }
    let strange: &[u8] =
        br#"{"head_dim": 8, "num_attention_heads": 1, "rope_theta": 9, "yarn": 1}"#;
    let (flags, files) = ("--config c.json --rope-mode neox --tokens 1", [("c.json", strange)]);
    assert_refused(kvrope(&format!("bench {flags}"), &files), "--ignore");
    assert_eq!(names(&bench_cpu(&format!("{flags} --ignore yarn"), &files)).len(), 2);

    let growing: &[u8] = br#"{"model_type": "smollm3", "head_dim": 8, "num_attention_heads": 4,
        "rope_scaling": {"type": "dynamic", "factor": 2}}"#;
    let files = [("c.json", growing)];
    assert_refused(kvrope(&format!("bench {flags}"), &files), "--seq-len");
    assert_refused(kvrope(&format!("bench {flags} --seq-len 9"), &files), "--layer");
    assert_eq!(names(&bench_cpu(&format!("{flags} --seq-len 9 --layer 0"), &files)).len(), 2);
}

#[test]
fn a_seed_draws_the_same_sweep_and_others_draw_every_layout() {
    let draw = |seed| Vec::from_iter(bench::sweep(seed).iter().map(ToString::to_string));
    let [first, again, second] = [1, 1, 2].map(draw);
    assert_eq!(first, again);
    assert_ne!(first, second);
    for layout in ["flat", "paged", "key-pages", "transposed-v", "preset-", "hadamard"] {
        for op in ["append_kv/", "read_kv/", "attend/"] {
            let is_one = |name: &String| name.starts_with(op) && name.contains(layout);
            assert!(first.iter().chain(&second).any(is_one), "no {op} on {layout}");
        }
    }
}

#[test]
fn a_sweep_ends_with_the_worst_of_each_operation() {
    let ran = kvrope("bench --backend cpu --memory 1 --sweep 1 --filter move_kv,read_kv", &[]);
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    let (all, worst) = ran.stdout.split_once("the worst, large").unwrap();
    let (large, small) = worst.split_once("the worst, small").unwrap();
    let shares = |table: &str, op: &str| {
        let rows = table.lines().filter(|row| row.starts_with(op));
        let share = |row: &str| row.rsplit_once('%')?.0.rsplit(' ').next()?.parse::<f64>().ok();
        Vec::from_iter(rows.filter_map(share))
    };
    for op in ["move_kv/", "read_kv/"] {
        let (large, small) = (shares(large, op), shares(small, op));
        assert_eq!((large.len(), small.len()), (3, 3), "{worst}");
        assert!(large.is_sorted() && small.is_sorted(), "{worst}");
        assert_eq!(shares(all, op).into_iter().reduce(f64::min), Some(large[0].min(small[0])));
    }
}

#[test]
fn bad_usage_is_refused() {
    for (arguments, message) in [
        ("--backend cpu --filter nothing", "no workload's name holds \"nothing\""),
        ("--backend metal", "unknown back end"),
        ("--head-size 80 --cache q8_0", "blocks of 32"),
        ("--rope-dims 130", "130"),
        ("--dtype q8_0", "q8_0"),
        ("--heads 0", "`heads` is 0"),
        ("--tokens 0", "--tokens"),
        ("--sweep 1 --cache q8_0", "cannot be used with"),
        ("--config missing.json", "missing.json"),
    ] {
        assert_refused(kvrope(&format!("bench {arguments}"), &[]), message);
    }
}

/// A report as the first release wrote it, which every later one must read.
fn version_1(device: &str, workload: &str) -> Value {
    json!({"format": "kvrope-bench", "version": 1, "kvrope": "0.1.0", "runs": [{
        "device": device, "driver": "1.0", "backend": "wgpu", "copy_gbps": 400.0,
        "workloads": [
            {"name": workload, "bytes": 600_000, "median_us": 2.0, "min_us": 1.9, "max_us": 2.5},
        ],
        "failures": [{"name": "shift/f16-f16/1t", "error": "wrong output"}],
    }]})
}

fn report(bytes: impl AsRef<[u8]>) -> Ran {
    kvrope("report a.json", &[("a.json", bytes.as_ref())])
}

#[test]
fn reports_merge_by_workload() {
    let [a, b] = [("A", "set_rows/1t"), ("B", "cpy/1t")].map(|(d, w)| version_1(d, w).to_string());
    let ran = kvrope("report a b", &[("a", a.as_bytes()), ("b", b.as_bytes())]);
    let expected = "\
| µs (share of copy) | A | B |
| --- | ---: | ---: |
| back end | wgpu | wgpu |
| driver | 1.0 | 1.0 |
| kvrope | 0.1.0 | 0.1.0 |
| copy, GB/s | 400 | 400 |
| set_rows/1t | 2.00 (75%) |  |
| shift/f16-f16/1t | failed | failed |
| cpy/1t |  | 2.00 (75%) |
";
    assert_eq!((ran.code, ran.stdout.as_str()), (0, expected));
}

#[test]
fn a_chained_time_is_the_headline() {
    let mut value = version_1("A", "append_kv/a/1t");
    value["runs"][0]["workloads"][0]["chained_us"] = json!(3.0);
    value["runs"][0]["workloads"][0]["fallback"] = json!("a reason");
    assert!(report(value.to_string()).stdout.contains("| 3.00 chained, 2.00 (75%) |"));
    let page = kvrope("report --html a", &[("a", value.to_string().as_bytes())]).stdout;
    for finding in ["3.00 µs a layer, in append_kv/a/1t, chained", "1 of 1 ran on a general"] {
        assert!(page.contains(finding), "no {finding:?} in {page}");
    }
    value["runs"][0]["workloads"][0]["chained_us"] = json!(0);
    assert_refused(report(value.to_string()), "`chained_us` must be positive");
}

#[test]
fn device_names_stay_text() {
    let name = "a|b\n<img src=x> [c](http://d) *e* _f_ `g` \u{1b}[2J www.h.i &lt; \\";
    let ran = report(version_1(name, "cpy/1t").to_string());
    let expected = r"| µs (share of copy) | a\|b &lt;img src=x&gt; \[c\](http\://d) \*e\* \_f\_ \`g\`  \[2J www\.h.i &amp;lt; \\ |";
    assert_eq!(ran.stdout.lines().next(), Some(expected));
}

#[test]
fn a_page_concludes_from_the_figures_and_keeps_names_as_text() {
    let run = |device: &str, slowness: f64| {
        let timed = |name: &str, bytes: u64, micros: f64| {
            let (name, us) = (format!("append_kv/{name}"), micros * slowness);
            json!({"name": name, "bytes": bytes, "median_us": us, "min_us": us, "max_us": us + 1.0})
        };
        let workloads = [
            timed("a/1t", 1000, 2.0),
            timed("a/unfused/1t", 1000, 6.0),
            timed("a/9t", 900_000, 10.0),
            timed("a/unfused/9t", 900_000, 15.0),
            timed("b/9t", 500_000, 10.0),
            timed("c/9t", 200_000, 10.0),
        ];
        json!({"device": device, "driver": device, "backend": "wgpu", "copy_gbps": 100, "workloads": workloads})
    };
    let mut both = version_1("", "");
    both["runs"] = json!([run("Slow", 4.0), run("<i>\"&", 1.0)]);
    let page = kvrope("report --html a", &[("a", both.to_string().as_bytes())]).stdout;
    for finding in [
        "Use wgpu on &lt;i&gt;&quot;&amp;. It averages 4.00× the speed of wgpu on Slow",
        "2.00 µs a layer, in append_kv/a/1t",
        "50% of a copy's 100 GB/s, the median of 3",
        "3.00× at 1t and 1.50× at 9t",
        "append_kv/c/9t, at 20% of the copy",
        "2 of 6 spread by over 10%",
    ] {
        assert!(page.contains(finding), "no {finding:?} in {page}");
    }
    assert!(!["<i>", "<script", "src=", "href=", "url("].iter().any(|part| page.contains(part)));
}

#[test]
fn a_report_reads_the_same_however_it_was_saved() {
    let mut value = version_1("Arc™ B580", "cpy/1t");
    let clean = report(value.to_string()).stdout;
    assert!(clean.contains("Arc™ B580"));
    value["runs"][0]["added_later"] = json!(true);
    let windows = format!("\u{feff}{value:#}").replace('\n', "\r\n");
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(report(windows).stdout, clean);
    assert_eq!(report(utf16).stdout, clean);
}

#[test]
fn what_is_no_report_is_refused_with_the_reason() {
    let changed = |pointer, to| {
        let mut value = version_1("A", "cpy/1t");
        *value.pointer_mut(pointer).unwrap() = to;
        report(value.to_string())
    };
    assert_refused(changed("/version", json!(2)), "a.json: the report's version is 2");
    assert_refused(changed("/format", json!("other")), "`format`");
    assert_refused(changed("/runs/0/copy_gbps", json!(0)), "`copy_gbps` must be positive");
    assert_refused(changed("/runs/0/workloads/0/median_us", json!(-1)), "\"cpy/1t\": times");
    assert_refused(changed("/runs/0/workloads/0", json!({})), "missing field `name`");
    assert_refused(report("{\n\"format\": "), "line 2");
    assert_refused(report("[".repeat(100_000)), "not a report");
    assert_refused(report([0xff, 0xff]), "not UTF-8");
    assert_refused(report(vec![b' '; (16 << 20) + 1]), "larger than 16 MiB");
    assert_refused(kvrope("report missing.json", &[]), "missing.json");
}
