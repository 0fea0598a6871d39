//! Reports as one HTML file each, with no script and nothing to fetch.

mod chart;
mod labels;
mod samples;
mod sections;
mod stages;

use minijinja::value::Serde;
use minijinja::{Environment, context};
use terrace_loadgen::report::Report;
use terrace_loadgen::stages::Stages;
use terrace_traces::stats::Reuse;

use chart::{FULL, Mark, Plot, Series};
pub use samples::Samples;
use sections::{MAX_LINES, Section, assumptions, breakdown, hits, latencies, usage};

use crate::assess::{Assessment, Goal, Service};
use crate::compare::Comparison;
use crate::cost::Terms;
use crate::flags::simulate_command;
use crate::plan::{Plan, PlanCandidate, frontier};
use crate::words::{counted, dollars, number, percent};

/// What a report is about.
#[derive(Debug)]
pub struct Subject {
    /// The model and the load, in words.
    pub title: String,
    /// What a cache could make of the load, if it records prefixes.
    pub reuse: Option<Reuse>,
}

/// The report of `terrace simulate`.
pub fn simulation(subject: &Subject, run: &Assessment, terms: &Terms) -> String {
    let deployment = &run.simulation.deployment;
    let name = format!("{} of {}", counted(deployment.chips as f64, "chip"), deployment.hardware);
    let cost = run.cost.iter().map(|cost| format!(", for {} an hour", dollars(cost.usd_per_hour)));
    let answer = format!("On {name}, {}{}.", verdict(&run.service), cost.collect::<String>());
    let mut lines = vec![("Deployment", format!("{}, {}", run.layout(), deployment.weights))];
    lines.extend(counts(&run.simulation.report).into_iter().chain(run.lines()));
    let runs = [(&*name, run)];
    let mut sections = vec![summary(lines, &[&run.simulation.report])];
    sections.extend(details(subject, &runs, &runs, runs[0]));
    sections.push(assumptions(&[run], terms));
    page("simulation", subject, &answer, &sections)
}

/// The report of `terrace replay`.
pub fn replay(subject: &Subject, report: &Report, samples: &Samples, percentile: f64) -> String {
    let goal = Goal { targets: report.targets, percentile };
    let (limits, samples) = (clients_view(samples), samples.sorted());
    let queue_grows = report.window.is_some_and(|window| window.queue_grows);
    let service = Service::new(&samples, queue_grows, &[], goal);
    let mut lines = counts(report);
    lines.extend(service.lines());
    lines.extend(report.servers.iter().map(|server| ("Servers", server.to_string())));
    lines.extend(
        report.error_examples.iter().map(|(kind, text)| ("Failure", format!("{kind}: {text}"))),
    );
    let sections = [
        summary(lines, &[report]),
        latencies(&[("measured", &samples)], &goal),
        hits(subject.reuse.as_ref(), &[]),
        limits,
    ];
    page("replay", subject, &format!("On this server, {}.", verdict(&service)), &sections)
}

/// The report of `terrace replay` in stages, with the samples of each.
pub fn replayed_stages(subject: &Subject, runs: &Stages<Report>, samples: &[Samples]) -> String {
    let sorted: Vec<_> = samples.iter().map(Samples::sorted).collect();
    let fullest = samples.iter().max_by_key(|samples| samples.caveat().len());
    let mut sections = vec![
        Section { warnings: runs.warnings(), ..Section::default() },
        stages::curve(runs),
        stages::distributions(runs, &sorted.iter().map(Vec::as_slice).collect::<Vec<_>>()),
    ];
    sections.extend(fullest.map(clients_view));
    page("replay", subject, &runs.answer(), &sections)
}

/// The report of `terrace simulate` in stages.
pub fn simulated_stages(subject: &Subject, runs: &Stages<Assessment>, terms: &Terms) -> String {
    let names: Vec<_> = runs.reports().map(|(level, _)| level.to_string()).collect();
    let named: Vec<_> =
        names.iter().zip(&runs.stages).map(|(name, stage)| (&**name, &stage.run)).collect();
    let samples: Vec<_> = named.iter().map(|(_, run)| &run.history.samples[..]).collect();
    let first = named[0].1;
    let lines = vec![("Deployment", format!("{} on {}", first.layout(), first.hardware()))];
    let sections = [
        Section { lines, warnings: runs.warnings(), ..Section::default() },
        stages::curve(runs),
        stages::distributions(runs, &samples),
        breakdown(&named),
        assumptions(&[first], terms),
    ];
    page("simulation", subject, &runs.answer(), &sections)
}

fn clients_view(samples: &Samples) -> Section {
    let text = format!(
        "These times were measured by the client, from when each request was due. The parts of TTFT, \
         the tiers' occupancy and the links cannot be seen from there; a simulation predicts them.{}",
        samples.caveat()
    );
    Section { title: "Assumptions", text, ..Section::default() }
}

/// The report of `terrace compare`.
pub fn comparison(subject: &Subject, comparison: &Comparison) -> String {
    let runs: Vec<_> = comparison.all().map(|run| (&*run.name, &run.report)).collect();
    let ranked = &runs[..comparison.runs.len()];
    let reports: Vec<_> = ranked.iter().map(|(_, run)| &run.simulation.report).collect();
    let [outcomes, parts] = comparison.tables();
    let ranking = Section {
        title: "Ranking",
        text: "Strategies that meet the targets come first, by cost; then the whole percent of \
               requests within every target decides, and then the mean TTFT. The bounds are the first strategy with \
               a cache that knows the future, and with one that never fills."
            .into(),
        tables: vec![outcomes],
        charts: cost_of_runs(ranked).into_iter().collect(),
        ..Section::default()
    };
    let links = |run: &Assessment| run.simulation.links.len();
    let fullest = ranked.iter().rev().max_by_key(|(_, run)| links(run));
    let shown = *fullest.filter(|_| links(ranked[0].1) == 0).unwrap_or(&ranked[0]);
    let mut details = details(subject, ranked, &runs, (&format!("\"{}\"", shown.0), shown.1));
    details[1].tables.push(parts);
    let mut sections = vec![summary(comparison.lines(), &reports), ranking];
    sections.extend(details);
    sections
        .push(assumptions(&ranked.iter().map(|run| run.1).collect::<Vec<_>>(), &comparison.terms));
    let commands =
        comparison.all().map(|run| (run.name.clone(), simulate_command(&run.simulate_args)));
    sections.push(repeating(commands.collect()));
    page("comparison", subject, &comparison.answer(), &sections)
}

/// The report of `terrace plan`.
pub fn plan(subject: &Subject, plan: &Plan) -> String {
    let (points, table) = plan.points();
    let name =
        |(at, c): (usize, &&PlanCandidate)| format!("#{}, {} x {}", at + 1, c.chips, c.hardware);
    let names: Vec<_> = points.iter().enumerate().map(name).collect();
    let runs: Vec<_> = names.iter().zip(&points).map(|(name, c)| (&**name, &c.report)).collect();
    let reports: Vec<_> = plan.subject().iter().map(|c| &c.report.simulation.report).collect();
    let costs = Section {
        title: "Cost against latency",
        text:
            "Each point is a simulated deployment. Its height is its TTFT or its TPOT as a share \
               of the target, whichever is worse, so those below the dashed line are fast enough. \
               A line joins the fastest at each price."
                .into(),
        charts: cost_frontier(plan, &points).into_iter().collect(),
        tables: vec![table],
        ..Section::default()
    };
    let mut sections = vec![summary(plan.lines(), &reports), costs];
    if let Some(choice) = plan.subject() {
        let name = if plan.best.is_some() { "the cheapest deployment" } else { "the nearest miss" };
        sections.extend(details(subject, &runs, &runs, (name, &choice.report)));
    }
    sections.push(assumptions(&runs.iter().map(|run| run.1).collect::<Vec<_>>(), &plan.terms));
    let safe = plan.robustness.iter().flat_map(|robustness| &robustness.safe);
    let safe = safe.map(|safe| ("With the model's error".into(), safe.command()));
    let commands = names.iter().cloned().zip(points.iter().map(|choice| choice.command()));
    sections.push(repeating(commands.chain(safe).collect()));
    page("plan", subject, &plan.answer(), &sections)
}

fn cost_frontier(plan: &Plan, points: &[&PlanCandidate]) -> Option<String> {
    // A run that has collapsed would squeeze all others into a corner.
    let highest = points.iter().map(|choice| choice.strain()).fold(4.0, f64::max);
    let at = |choice: &PlanCandidate| (choice.usd_per_hour, 100.0 * choice.strain());
    let mut series = Vec::new();
    for (colour, machine) in plan.machines.iter().enumerate() {
        let shown = machine.finished.iter().filter(|choice| choice.strain() <= highest);
        let missed = shown.filter(|choice| !choice.report.service.meets);
        let (name, met) = (&machine.hardware, frontier(machine.finished.iter()));
        series.extend([
            Series::new("", colour, Mark::Line, met.iter().map(at)),
            Series::new(name, colour, Mark::Dots, met.iter().map(at)),
            Series::new(&format!("{name}, misses"), colour, Mark::Rings, missed.map(at)),
        ]);
    }
    let label = |(index, choice): (usize, &&PlanCandidate)| {
        let is_best = |best: &PlanCandidate| best.simulate_args == choice.simulate_args;
        let chips = plan.machines.iter().flat_map(|machine| &machine.best).any(is_best);
        let chips = if chips {
            format!(", {}", counted(choice.chips as f64, "chip"))
        } else {
            String::new()
        };
        Some((at(choice), format!("#{}{chips}", index + 1))).filter(|(at, _)| at.1.is_finite())
    };
    let plot = Plot {
        title: format!("What it costs to meet {}", plan.goal.describe()),
        axes: ["dollars an hour".into(), "latency, % of target (log scale)".into()],
        log: [false, true],
        series,
        rules: vec![(1, 100.0, "target".into())],
        labels: points.iter().enumerate().filter_map(label).collect(),
    };
    plot.svg(FULL)
}

/// Nothing if the runs all cost the same.
fn cost_of_runs(runs: &[(&str, &Assessment)]) -> Option<String> {
    let service = &runs[0].1.service;
    runs.iter().find(|(_, run)| run.usd_per_hour() != runs[0].1.usd_per_hour())?;
    let dot = |(colour, (name, run)): (usize, &(&str, &Assessment))| {
        let mark = if run.service.meets { Mark::Dots } else { Mark::Rings };
        Series::new(
            name,
            colour,
            mark,
            run.service.whole.ttft_ms.map(|ms| (run.usd_per_hour(), ms)),
        )
    };
    let plot = Plot {
        title: "Cost against latency (a ring misses the targets)".into(),
        axes: [
            "dollars an hour".into(),
            format!("TTFT at p{}, ms (log scale)", service.percentile),
        ],
        log: [false, true],
        series: runs.iter().take(MAX_LINES).enumerate().map(dot).collect(),
        rules: service
            .goal
            .targets
            .ttft_ms
            .map(|ms| (1, ms, "target".into()))
            .into_iter()
            .collect(),
        ..Plot::default()
    };
    plot.svg(FULL)
}

/// Lines for the first of `lined`, a bar for each of `barred`, and the tiers of one run.
fn details(
    subject: &Subject,
    lined: &[(&str, &Assessment)],
    barred: &[(&str, &Assessment)],
    (name, run): (&str, &Assessment),
) -> [Section; 4] {
    let lined = &lined[..lined.len().min(MAX_LINES)];
    let samples: Vec<_> =
        lined.iter().map(|&(name, run)| (name, &run.history.samples[..])).collect();
    [
        latencies(&samples, &run.service.goal),
        breakdown(barred),
        usage(name, run),
        hits(subject.reuse.as_ref(), lined),
    ]
}

fn summary(lines: Vec<(&'static str, String)>, reports: &[&Report]) -> Section {
    let mut warnings: Vec<_> = reports.iter().flat_map(|report| report.warnings.clone()).collect();
    warnings.sort_unstable();
    warnings.dedup();
    Section { lines, warnings, ..Section::default() }
}

fn repeating(commands: Vec<(String, String)>) -> Section {
    Section { title: "Repeating a run", commands, ..Section::default() }
}

fn verdict(service: &Service) -> String {
    match (service.meets, service.goal.is_set()) {
        (true, true) => format!("the load meets {}", service.goal.describe()),
        (true, false) => {
            format!("p{} is {}", service.percentile, service.whole.describe(&service.goal))
        }
        (false, true) => format!("the load misses its targets: {}", service.missed.join(", and ")),
        (false, false) => service.missed.join(", and "),
    }
}

fn counts(report: &Report) -> Vec<(&'static str, String)> {
    let [done, failed, seconds, rate] = [
        report.completed as f64,
        report.failed as f64,
        report.duration_s,
        report.output_tokens_per_s,
    ]
    .map(number);
    let requests = format!(
        "{done} completed and {failed} failed in {seconds} s; {rate} output tokens a second"
    );
    let share = |tokens: u64| percent(tokens as f64 / report.input_tokens.max(1) as f64);
    let hits = report.cached_tokens.map(|cached| {
        format!(
            "{} of prompt tokens, of a possible {}",
            share(cached),
            share(report.expected_cached_tokens)
        )
    });
    let window = report.window.map(|window| ("Window", window.to_string()));
    let hits = hits.map(|hits| ("Cache hits", hits));
    [("Requests", requests)].into_iter().chain(window).chain(hits).collect()
}

fn page(kind: &str, subject: &Subject, answer: &str, sections: &[Section]) -> String {
    let title = format!("Terrace {kind}: {}", subject.title);
    let values = context! { title, answer, sections => Serde(sections) };
    // The name's ending turns escaping on.
    let page = Environment::new().render_named_str("page.html", include_str!("page.html"), values);
    page.expect("the template is valid")
}
