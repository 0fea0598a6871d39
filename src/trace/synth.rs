//! `terrace trace synth`.

use terrace_traces::synth::{Kind, Synth};

use super::destination::Destination;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The kind of workload, which sets the defaults of its shape
    #[arg(value_name = "chat|rag|agent")]
    kind: Kind,
    #[command(flatten)]
    destination: Destination,
    /// The number of requests [default: 1000]
    #[arg(long, value_name = "N")]
    requests: Option<usize>,
    /// Requests a second, once as many conversations end as start [default: 1]
    #[arg(long, value_name = "R")]
    rate: Option<f64>,
    /// The gamma shape of the gaps: 1 is Poisson, less is burstier, inf is even [default: 1]
    #[arg(long, value_name = "SHAPE")]
    burstiness: Option<f64>,
    /// The same seed gives the same trace
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The mean number of turns in a conversation
    #[arg(long, value_name = "N", help_heading = "Shape")]
    turns: Option<f64>,
    /// The mean pause between an answer and the next turn
    #[arg(long, value_name = "SECONDS", help_heading = "Shape")]
    think: Option<f64>,
    /// The number of different system prompts
    #[arg(long, value_name = "N", help_heading = "Shape")]
    systems: Option<u32>,
    /// The length of a system prompt
    #[arg(long, value_name = "TOKENS", help_heading = "Shape")]
    system_tokens: Option<u32>,
    /// The number of different documents, of which a conversation has one
    #[arg(long, value_name = "N", help_heading = "Shape")]
    documents: Option<u32>,
    /// The length of a document
    #[arg(long, value_name = "TOKENS", help_heading = "Shape")]
    document_tokens: Option<u32>,
    /// The mean length of a message
    #[arg(long, value_name = "TOKENS", help_heading = "Shape")]
    message_tokens: Option<u32>,
    /// The mean length of an answer
    #[arg(long, value_name = "TOKENS", help_heading = "Shape")]
    output_tokens: Option<u32>,
    /// A conversation ends before it outgrows this
    #[arg(long, value_name = "TOKENS", help_heading = "Shape")]
    context: Option<u32>,
    /// The tokens that each block id stands for
    #[arg(long, value_name = "TOKENS", help_heading = "Shape")]
    trace_block_size: Option<u32>,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    let usual = Synth::new(args.kind);
    let synth = Synth {
        requests: args.requests.unwrap_or(usual.requests),
        rate: args.rate.unwrap_or(usual.rate),
        burstiness: args.burstiness.unwrap_or(usual.burstiness),
        turns: args.turns.unwrap_or(usual.turns),
        think_s: args.think.unwrap_or(usual.think_s),
        systems: args.systems.unwrap_or(usual.systems),
        system_tokens: args.system_tokens.unwrap_or(usual.system_tokens),
        documents: args.documents.unwrap_or(usual.documents),
        document_tokens: args.document_tokens.unwrap_or(usual.document_tokens),
        message_tokens: args.message_tokens.unwrap_or(usual.message_tokens),
        output_tokens: args.output_tokens.unwrap_or(usual.output_tokens),
        context: args.context.unwrap_or(usual.context),
        block_size: args.trace_block_size.unwrap_or(usual.block_size),
        seed: args.seed,
    };
    args.destination.write(synth.generate()?)
}
