//! `terrace quantize`, and `terrace eval` of what it writes.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use safetensors::SafeTensors;
use serde_json::Value;

use crate::checkpoints::{Expected, LAYOUTS, altered, assert_agrees, fixture, rewritten, serve};
use crate::client::until;
use crate::families::HYBRIDS;
use crate::process::{TINY, terrace};
use crate::quality::report;
use crate::reference::prompt_logprobs;

fn quantize(model: impl AsRef<Path>, flags: &str, output: &Path) -> Value {
    report(&format!("quantize {} {flags} --output {}", model.as_ref().display(), output.display()))
}

fn eval(model: impl AsRef<Path>, flags: &str) -> Value {
    report(&format!("eval {} --backend cpu {flags}", model.as_ref().display()))
}

fn number(report: &Value, key: &str) -> f64 {
    report[key].as_f64().unwrap_or_else(|| panic!("{report}"))
}

fn entries(folder: &Path) -> usize {
    folder.read_dir().unwrap().count()
}

/// The checksum of each of the layers' matrices, as Terrace reads them, in BF16 with no sign on
/// a zero.
fn unpacked_checksums(model: &Path) -> BTreeMap<String, u32> {
    let output = tempfile::tempdir().unwrap();
    quantize(model, "--quant bf16", output.path());
    let bytes = fs::read(output.path().join("model.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let checksum = |bytes: &[u8]| {
        let values = bytes.as_chunks().0.iter();
        let bytes: Vec<u8> =
            values.flat_map(|&value| if value == [0, 0x80] { [0; 2] } else { value }).collect();
        crc32fast::hash(&bytes)
    };
    let matrices =
        tensors.filter(|(name, view)| name.contains(".layers.") && view.shape().len() > 1);
    matrices.map(|(name, view)| (name.replace(".weight", ""), checksum(view.data()))).collect()
}

#[test]
fn every_layout_unpacks_to_the_very_values_that_its_own_tool_reads() {
    for name in LAYOUTS {
        assert_eq!(unpacked_checksums(&fixture(name)), Expected::of(name).crc32, "{name}");
    }
}

#[tokio::test]
async fn compressed_tensors_reads_what_is_written_to_the_same_values() {
    for (family, quant) in [("qwen2", "fp8"), ("qwen3", "nvfp4"), ("mistral", "mxfp4")] {
        let (name, output) = (format!("terrace-{quant}"), tempfile::tempdir().unwrap());
        let (expected, output) = (Expected::of(&name), output.path());
        quantize(fixture(family), &format!("--quant {quant}"), output);
        for file in ["config.json", "model.safetensors"] {
            let written = crc32fast::hash(&fs::read(output.join(file)).unwrap());
            assert_eq!(written, expected.files[file], "{name}/{file} changed; run make_models.py");
        }
        assert_eq!(unpacked_checksums(output), expected.crc32, "{name}");
        assert_agrees(&name, &serve(output, ""), 0.05).await;
    }
}

#[test]
fn the_output_is_a_whole_model_that_eval_compares_with_its_original() {
    let parent = tempfile::tempdir().unwrap();
    let (output, text) = (parent.path().join("new/fp8"), "--text LICENSE --window 100");
    let record = quantize(TINY, "--quant fp8", &output);
    for file in ["tokenizer.json", "chat_template.jinja", "generation_config.json"] {
        assert_eq!(
            fs::read(output.join(file)).unwrap(),
            fs::read(Path::new(TINY).join(file)).unwrap()
        );
    }
    let permissions = |file: &str| output.join(file).metadata().unwrap().permissions();
    assert_eq!(permissions("model.safetensors"), permissions("config.json"));

    let found = eval(&output, text);
    assert_eq!(found["bits_per_weight"], record["bits_per_weight"]);
    assert_eq!(found["reference_perplexity"], eval(TINY, text)["perplexity"]);
    assert!(number(&found, "kl") > 0.001, "{found}");
    // With the same head, writing and loading give what converting at load does.
    let with_flag = format!("{text} --quant fp8");
    assert_eq!(eval(&output, &with_flag), eval(TINY, &with_flag));

    fs::remove_file(output.join("terrace_quantize.json")).unwrap();
    assert!(eval(&output, text)["kl"].is_null());
    assert_eq!(eval(&output, &format!("{text} --reference {TINY}")), found);
}

#[test]
fn experts_hybrids_and_a_head_of_its_own_are_written_as_they_are_converted_at_load() {
    let text = "--text LICENSE --window 100";
    let names = ["granitemoeshared", "mixtral", "mixtral-fused", "qwen3_moe", "own-head"];
    for name in names.into_iter().chain(HYBRIDS) {
        for quant in ["fp8", "nvfp4", "mxfp4"] {
            let (original, output) = (with_tokenizer(name), tempfile::tempdir().unwrap());
            quantize(original.path(), &format!("--quant {quant}"), output.path());
            let flags = format!("{text} --quant {quant}");
            let found = eval(output.path(), &flags);
            assert_eq!(found, eval(original.path(), &flags), "{name} {quant}");
            assert!(number(&found, "kl") > 0.0, "{found}");
        }
    }
}

#[tokio::test]
async fn the_parts_beside_a_text_model_are_copied_and_left_out_of_its_quantization() {
    let (name, output) = ("qwen3_5_moe-wrapped", tempfile::tempdir().unwrap());
    quantize(fixture(name), "--quant fp8", output.path());
    let [original, written] =
        [&fixture(name), output.path()].map(|it| fs::read(it.join("model.safetensors")).unwrap());
    let [original, written] = [&original, &written].map(|it| SafeTensors::deserialize(it).unwrap());
    let vision: Vec<_> = original.iter().filter(|(name, _)| name.contains("visual")).collect();
    assert!(
        !vision.is_empty() && vision.iter().all(|(name, it)| written.tensor(name).unwrap() == *it)
    );
    let config: Value =
        serde_json::from_slice(&fs::read(output.path().join("config.json")).unwrap()).unwrap();
    let ignored = config["quantization_config"]["ignore"].as_array().unwrap();
    let layer = "model.language_model.layers.0";
    for module in [
        "model.visual.blocks.0.attn.qkv",
        &format!("{layer}.linear_attn.in_proj_a"),
        &format!("{layer}.mlp.shared_expert_gate"),
    ] {
        assert!(ignored.contains(&module.into()), "{module}");
    }
    let [written, original] = [output.path(), &fixture(name)].map(|it| serve(it, "--quant fp8"));
    let ids = Expected::of(name).ids;
    assert_eq!(prompt_logprobs(&written, &ids).await, prompt_logprobs(&original, &ids).await);
}

fn with_tokenizer(name: &str) -> tempfile::TempDir {
    let folder = rewritten(name, |_| {});
    fs::copy(Path::new(TINY).join("tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    folder
}

/// The flags for a text to calibrate on, and for another to score.
fn split_text(folder: &Path) -> [String; 2] {
    let (sample, unseen) = (folder.join("sample"), folder.join("unseen"));
    let text = fs::read_to_string("LICENSE").unwrap();
    fs::write(&unseen, &text[..3000]).unwrap();
    fs::write(&sample, &text[3000..]).unwrap();
    [format!("--calibration {}", sample.display()), format!("--text {}", unseen.display())]
}

#[test]
fn calibration_lowers_the_divergence_of_hybrids_and_of_experts_whether_stacked_or_not() {
    let folder = tempfile::tempdir().unwrap();
    let [calibration, unseen] = split_text(folder.path());
    for name in ["granitemoeshared", "mixtral", "qwen3_5_moe", "gemma4", "gpt_oss-bf16"] {
        let (original, mut last) = (with_tokenizer(name), f64::INFINITY);
        for flags in [
            "--quant nvfp4",
            &format!("--quant nvfp4 {calibration}"),
            &format!("--bits 7 {calibration}"),
        ] {
            let output = tempfile::tempdir().unwrap();
            quantize(original.path(), flags, output.path());
            let kl = number(&eval(output.path(), &unseen), "kl");
            assert!(kl < 0.9 * last, "{name} {flags}: {kl} after {last}");
            last = kl;
        }
    }
}

#[test]
fn calibration_lowers_the_divergence_on_other_text_and_keeps_to_its_budget() {
    let folder = tempfile::tempdir().unwrap();
    let [calibration, unseen] = split_text(folder.path());
    let runs = [
        ("--quant nvfp4".to_owned(), 4.52),
        (format!("--quant nvfp4 {calibration}"), 4.52),
        (format!("--bits 7 {calibration}"), 7.0),
        (format!("--bits 12 {calibration}"), 12.0),
    ];
    let (mut last, mut formats) = (f64::INFINITY, Vec::new());
    for (flags, bits) in runs {
        let output = tempfile::tempdir().unwrap();
        let record = quantize(TINY, &flags, output.path());
        let found = eval(output.path(), &unseen);
        println!("{flags}: {found}");
        assert!((0.85 * bits..=bits).contains(&number(&found, "bits_per_weight")), "{found}");
        assert!(number(&found, "kl") < 0.8 * last, "{flags}: {found} after {last}");
        last = number(&found, "kl");
        formats.extend(record["matrices"].as_array().unwrap().iter().map(|m| m["format"].clone()));
    }
    assert!(["nvfp4", "fp8", "f16"].iter().all(|format| formats.contains(&Value::from(*format))));
}

#[test]
fn a_matrix_that_cannot_move_the_output_gets_no_extra_bits() {
    // With no output projection, the first layer's queries, keys and values lead nowhere.
    let model = altered("qwen3", "self_attn.o_proj.weight", |_, bytes| bytes.fill(0));
    fs::copy(Path::new(TINY).join("tokenizer.json"), model.path().join("tokenizer.json")).unwrap();
    let output = tempfile::tempdir().unwrap();
    let record = quantize(model.path(), "--calibration LICENSE --bits 16", output.path());
    for matrix in record["matrices"].as_array().unwrap() {
        let idle = matrix["name"].as_str().unwrap().contains("0.self_attn");
        assert_eq!(matrix["format"], if idle { "nvfp4" } else { "bf16" }, "{matrix}");
    }
}

#[test]
#[ignore = "takes minutes"]
fn smollm2_at_five_and_a_half_bits_keeps_within_its_limit_of_divergence() {
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/text/wikitext2-test-head.txt");
    let Ok(whole) = fs::read_to_string(&text) else {
        return crate::skip(format_args!("{} is absent", text.display()));
    };
    let folder = tempfile::tempdir().unwrap();
    let (sample, output) = (folder.path().join("sample"), folder.path().join("model"));
    // The windows that are scored lie in the two articles before this one.
    fs::write(&sample, &whole[whole.find(" = Kiss You").unwrap()..]).unwrap();
    let flags = format!("--bits 5.5 --calibration {}", sample.display());
    quantize("HuggingFaceTB/SmolLM2-135M-Instruct", &flags, &output);
    let found = eval(&output, &format!("--text {}", text.display()));
    println!("{found}");
    assert!(number(&found, "bits_per_weight") <= 5.5 && number(&found, "kl") <= 0.09, "{found}");
}

#[test]
fn what_cannot_be_quantized_is_named_and_leaves_nothing() {
    let parent = tempfile::tempdir().unwrap();
    let taken = parent.path().join("taken");
    fs::create_dir(&taken).unwrap();
    fs::write(taken.join("precious"), "too short").unwrap();
    let nan = altered("qwen3", "mlp.down_proj.weight", |_, bytes| bytes[..2].fill(0xff));
    let (taken, new) = (taken.display(), format!("--output {}/new", parent.path().display()));
    let cases = [
        (format!("{TINY} --quant fp8 --output {taken}"), "exists and is not empty"),
        (format!("{TINY} --quant fp8 --output {taken}/precious"), "precious: Not a directory"),
        (format!("./nowhere --quant fp8 {new}"), "./nowhere"),
        (format!("{} --quant fp8 {new}", fixture("nvfp4").display()), "already quantized"),
        (format!("{} --quant fp8 {new}", nan.path().display()), "down_proj` has a weight"),
        (format!("{TINY} --quant int4 {new}"), "expected bf16, fp8, nvfp4 or mxfp4"),
        (format!("{TINY} --bits 5 {new}"), "--calibration"),
        (format!("{TINY} --bits 4 --calibration LICENSE {new}"), "nvfp4 alone takes 4.5"),
        (format!("{TINY} --bits 6 --calibration {taken}/precious {new}"), "has 9 tokens"),
        (format!("{TINY} --bits 6 --calibration missing {new}"), "cannot read missing"),
    ];
    for (flags, cause) in cases {
        let output = terrace(&format!("quantize {flags}")).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && log.contains(cause), "{flags}: {log}");
        assert_eq!(
            (entries(parent.path()), entries(&parent.path().join("taken"))),
            (1, 1),
            "{flags}"
        );
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_full_disk_or_a_signal_leaves_nothing() {
    let parent = tempfile::tempdir().unwrap();
    let (binary, output) = (env!("CARGO_BIN_EXE_terrace"), parent.path().join("new"));
    let script =
        format!("ulimit -f 8; exec {binary} quantize {TINY} --quant fp8 -o {}", output.display());
    let failed = Command::new("sh").args(["-c", &script]).output().unwrap();
    assert!(String::from_utf8(failed.stderr).unwrap().contains("File too large"));
    assert_eq!(entries(parent.path()), 0);

    // Reading this model never ends, as its config.json is a pipe.
    let model = tempfile::tempdir().unwrap();
    let pipe = model.path().join("config.json");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let flags = format!("quantize {} --quant fp8 -o {}", model.path().display(), output.display());
    let mut child = terrace(&flags).stderr(Stdio::null()).spawn().unwrap();
    let _reached = fs::File::options().write(true).open(&pipe).unwrap();
    assert!(entries(parent.path()) == 1 && !output.exists());
    assert!(Command::new("kill").arg(child.id().to_string()).status().unwrap().success());
    until("it ends", async || child.try_wait().unwrap().is_some()).await;
    assert_eq!((child.wait().unwrap().code(), entries(parent.path())), (Some(1), 0));
}
