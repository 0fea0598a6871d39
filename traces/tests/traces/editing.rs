//! Slicing, rescaling, merging, shrinking and exporting.

use terrace_traces::read::{self, Format, ReadOptions, Source};
use terrace_traces::synth::{Kind, Synth};
use terrace_traces::write::Export;
use terrace_traces::{Edits, Trace};

use crate::{assert_says, blocks, ideal_hit_ratio, read, rows, turns, written};

fn conversation() -> Trace {
    let file = r#"{"terrace_trace":1,"block_size":512}
{"arrival_s":0,"input_tokens":1024,"output_tokens":64,"id":0,"blocks":[0,1]}
{"arrival_s":4,"input_tokens":600,"output_tokens":0,"blocks":[0,7]}
{"arrival_s":6,"input_tokens":1600,"output_tokens":32,"id":2,"after":0,"think_s":2,"blocks":[0,1,2]}
{"arrival_s":10,"input_tokens":2048,"output_tokens":128,"after":2,"think_s":3,"blocks":[0,1,2,3]}"#;
    read(file).0
}

fn edited(edits: Edits) -> Trace {
    edits.apply(conversation()).unwrap()
}

#[test]
fn a_slice_starts_at_zero_and_keeps_the_turns_within_it() {
    let slice = edited(Edits { from_s: Some(6.0), to_s: Some(11.0), ..Edits::default() });
    assert_eq!(rows(&slice), [(0, 1600, 32), (4_000_000, 2048, 128)]);
    assert_eq!(turns(&slice), [None, Some((0, Some(3000)))]);
    assert_eq!(edited(Edits { to_s: Some(6.0), ..Edits::default() }).requests().len(), 2);
}

#[test]
fn speed_divides_arrivals_and_think_times() {
    let edits =
        Edits { drop_empty: true, speed: Some(4.0), max_output: Some(50), ..Edits::default() };
    let fast = edited(edits);
    assert_eq!(rows(&fast), [(0, 1024, 50), (1_500_000, 1600, 32), (2_500_000, 2048, 50)]);
    assert_eq!(turns(&fast), [None, Some((0, Some(500))), Some((1, Some(750)))]);
}

#[test]
fn scaling_up_makes_new_conversations() {
    let chat = Synth { requests: 2000, ..Synth::new(Kind::Chat) }.generate().unwrap();
    let tripled = chat.clone().scale(3.0, 0).unwrap();
    assert_eq!(tripled.requests().len(), 6000);
    assert_eq!(tripled.distinct_blocks(), 3 * chat.distinct_blocks());
    assert_eq!(ideal_hit_ratio(&tripled), ideal_hit_ratio(&chat));
    assert!(tripled.duration() < chat.duration().mul_f64(1.01));
    let instants = tripled.requests().chunk_by(|one, other| one.arrival == other.arrival).count();
    assert!(instants > 5990, "copies arrive together");
}

#[test]
fn scaling_down_keeps_conversations_whole_even_if_only_blocks_show_them() {
    let chat =
        Synth { requests: 4000, system_tokens: 64, ..Synth::new(Kind::Chat) }.generate().unwrap();
    for trace in [chat.clone(), chat.without_turns()] {
        let quarter = trace.clone().scale(0.25, 0).unwrap();
        assert!((700..1300).contains(&quarter.requests().len()));
        assert!((ideal_hit_ratio(&quarter) - ideal_hit_ratio(&trace)).abs() < 0.04);
    }
}

#[test]
fn merged_traces_share_nothing_and_lose_no_sharing() {
    let chat = Synth { requests: 50, ..Synth::new(Kind::Chat) }.generate().unwrap();
    let hit_tokens = |trace: &Trace| {
        let input: u32 = trace.requests().iter().map(|request| request.input_tokens).sum();
        (ideal_hit_ratio(trace) * f64::from(input)).round()
    };
    let merged = Trace::merge(vec![conversation(), chat.clone(), conversation()]).unwrap();
    assert_eq!((merged.requests().len(), merged.block_size()), (58, Some(16)));
    assert_eq!(hit_tokens(&merged), hit_tokens(&chat) + 2.0 * hit_tokens(&conversation()));
    let untimed = Trace::uniform(1, 1, 1).unwrap();
    assert_says(&Trace::merge(vec![chat, untimed]).unwrap_err().0, &["trace 2", "--rate"]);
}

#[test]
fn shrinking_shortens_blocks_and_keeps_their_ids() {
    let small = conversation().shrink_to(140).unwrap();
    assert_eq!((small.block_size(), blocks(&small)), (Some(32), blocks(&conversation())));
    let lengths: Vec<_> = rows(&small).iter().map(|&(_, input, output)| (input, output)).collect();
    assert_eq!(lengths, [(64, 4), (38, 0), (100, 2), (128, 8)]);
    assert_eq!(conversation().shrink_to(4096).unwrap(), conversation());

    let tiny = conversation().shrink_to(3).unwrap();
    assert_eq!((tiny.block_size(), tiny.longest_context()), (Some(1), 3));
    assert_eq!(blocks(&tiny), [vec![0], vec![1], vec![0], vec![0, 2]]);
}

#[test]
fn an_export_to_mooncake_is_read_as_mooncake_and_says_what_it_lost() {
    let export = Export::mooncake(conversation()).unwrap();
    let (back, origin) = read(written(&export));
    assert_eq!((origin.format, rows(&back)), (Format::Mooncake, rows(&conversation())));
    assert_eq!(blocks(&back), [vec![0, 1], vec![0, 2], vec![0, 1, 3, 4], vec![0, 1, 3, 5]]);
    assert_says(&export.notes.join("\n"), &["no turns"]);

    let chat = Synth { requests: 50, ..Synth::new(Kind::Chat) }.generate().unwrap();
    assert_says(&Export::mooncake(chat).unwrap().notes.join("\n"), &["rounded", "ideal hit ratio"]);
}

#[test]
fn a_saved_file_is_packed_by_its_name_and_leaves_nothing_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    for (name, start) in [("a.jsonl", b'{'), ("a.jsonl.gz", 0x1f), ("a.jsonl.zst", 0x28)] {
        let path = folder.path().join(name);
        Export::terrace(conversation()).save(&path).unwrap();
        assert_eq!(std::fs::read(&path).unwrap()[0], start);
        let (back, _) = read::read(Source::Path(&path), &ReadOptions::default(), None).unwrap();
        assert_eq!(back, conversation());
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 3);
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let usual = Edits::default;
    for (edits, flag) in [
        (Edits { speed: Some(0.0), ..usual() }, "--speed"),
        (Edits { speed: Some(f64::NAN), ..usual() }, "--speed"),
        (Edits { scale: Some(1e12), ..usual() }, "--scale"),
        (Edits { rate: Some(-1.0), ..usual() }, "--rate"),
        (Edits { rate: Some(1.0), burstiness: Some(0.0), ..usual() }, "--burstiness"),
        (Edits { from_s: Some(11.0), ..usual() }, "--from"),
        (Edits { to_s: Some(f64::INFINITY), ..usual() }, "--to"),
        (Edits { shrink_to: Some(1), ..usual() }, "--shrink-to"),
        (Edits { max_output: Some(0), ..usual() }, "--max-output"),
        (Edits { limit: Some(0), ..usual() }, "--limit"),
    ] {
        assert_says(&edits.apply(conversation()).unwrap_err().0, &[flag]);
    }
}

#[test]
fn an_assumed_reuse_is_what_a_cache_could_hit() {
    let chat = Synth { requests: 2000, ..Synth::new(Kind::Chat) }.generate().unwrap();
    for asked in [0.0, 0.3, 0.6] {
        let (trace, reached) = chat.clone().without_prefixes().assume_reuse(asked, 0).unwrap();
        assert_eq!(rows(&trace), rows(&chat));
        assert!((reached - asked).abs() < 0.01, "{reached} for {asked}");
        assert!((ideal_hit_ratio(&trace) - reached).abs() < 1e-3);
    }
    assert_says(&chat.assume_reuse(0.3, 0).unwrap_err().to_string(), &["records which prefixes"]);
}
