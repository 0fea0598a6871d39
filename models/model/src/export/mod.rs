//! Writes a model as a compressed-tensors checkpoint.

mod compressed;
mod record;
mod shards;
mod staging;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

pub use self::record::{Entry, Record};
use self::shards::Shards;
pub use self::staging::Staging;
use self::staging::write_json;
use crate::checkpoint::Tensor;
use crate::modules::{Module, Role};
use crate::quantize::convert_projection;
use crate::unread::is_outside;
use crate::{BackendError, Format, LoadFormat, Matrix, Projection, Quant, Result, Weights};

/// The most bytes in a file, all of which are in memory at once.
const SHARD_BYTES: usize = 4_000_000_000;

/// The files beside the weights that are copied, where they exist.
const COMPANIONS: [&str; 15] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "LICENSE",
    "NOTICE",
];

/// A model that is to be written in another format.
pub struct Source {
    folder: PathBuf,
    config: Map<String, Value>,
    pub(crate) weights: Weights,
    pub(crate) format: Format,
}

/// The matrices of one projection, as they are to be written.
pub struct Rounded<'a> {
    pub(crate) layer: usize,
    pub(crate) projection: Projection,
    /// `None` leaves them as they are.
    pub(crate) matrices: Option<Vec<Matrix<'a>>>,
    pub(crate) sensitivity: Option<f64>,
}

impl Source {
    /// Opens the model in `folder`. One that is quantized can only be unpacked to BF16.
    pub fn open(folder: &Path, quant: Quant) -> Result<Self> {
        let (weights, format) = (Weights::open(folder, LoadFormat::Auto, None)?, quant.format());
        weights.check_fits(format)?;
        if !weights.formats()?.iter().all(|format| format.is_plain()) && quant != Quant::Bf16 {
            return Err(BackendError(format!(
                "{} is already quantized; start from the original, or unpack it with --quant bf16",
                folder.display()
            )));
        }
        let config = terrace_spec::raw_config(folder).map_err(BackendError::new)?;
        Ok(Self { folder: folder.to_owned(), config, weights, format })
    }

    /// Whether `transformers` 5 would load the result and get its experts wrong: it passes over the
    /// scales of stacked experts, and NVFP4's global scale of any.
    pub fn is_misread_by_transformers(&self) -> bool {
        let is_stacked = self.weights.modules().in_layers().any(|module| module.stacked.is_some());
        match self.format {
            Format::Bf16 => false,
            Format::Nvfp4 => self.weights.spec().moe().is_some(),
            _ => is_stacked,
        }
    }

    /// Its weights as they are.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Rounds each weight to the nearest value, one projection at a time.
    pub fn nearest(&self) -> impl Iterator<Item = Result<Rounded<'_>>> {
        self.weights.modules().projections().into_iter().map(|(layer, projection)| {
            let originals =
                self.originals(&self.weights.modules().of_projection(layer, projection))?;
            let matrices = Some(convert_projection(originals, |_| self.format));
            Ok(Rounded { layer, projection, matrices, sensitivity: None })
        })
    }

    /// Matrices as they are stored.
    pub(crate) fn originals(&self, modules: &[Module]) -> Result<Vec<Matrix<'_>>> {
        let original = |module: &Module| match self.weights.stored(module)? {
            matrix if matrix.peak().is_finite() => Ok(matrix),
            _ => Err(BackendError(format!("`{}` has a weight that is not finite", module.name))),
        };
        modules.iter().map(original).collect()
    }

    /// The bytes of the layers' matrices if all get the format, and their weights.
    pub(crate) fn layer_size(&self) -> (usize, usize) {
        let (modules, format) = (self.weights.modules().in_layers(), self.format);
        modules.fold((0, 0), |(bytes, weights), Module { rows, cols, .. }| {
            let scales = size_of::<f32>() * if format == Format::Fp8 { rows } else { 1 };
            let size = format.bytes(rows * cols) + format.block_scale_bytes(rows, cols) + scales;
            (bytes + size, weights + rows * cols)
        })
    }

    /// Fills the empty folder `output`. `origin` is the hub id or folder to record as the source.
    pub fn write<'a>(
        &self,
        rounded: impl Iterator<Item = Result<Rounded<'a>>>,
        origin: &str,
        output: &Path,
    ) -> Result<Record> {
        let mut shards = Shards::new(output, SHARD_BYTES);
        let (mut entries, mut formats, mut layer_bytes) = (Vec::new(), Vec::new(), 0);
        for rounded in rounded {
            let Rounded { layer, projection, matrices, sensitivity } = rounded?;
            let modules = self.weights.modules().of_projection(layer, projection);
            for (index, module) in modules.into_iter().enumerate() {
                let original = self.weights.stored(&module)?;
                let matrix = matrices.as_ref().map_or(&original, |matrices| &matrices[index]);
                compressed::add(&mut shards, &module, matrix, original.format())?;
                layer_bytes += matrix.bytes();
                formats.push(matrix.format());
                let (format, weights) =
                    (matrix.format().name().into(), matrix.rows() * matrix.cols());
                entries.push(Entry { name: module.name, format, weights, sensitivity });
            }
            self.weights.release_pages();
        }
        self.add_the_rest(&mut shards)?;
        let weight_bytes = shards.finish()? as u64;

        let modules: Vec<_> = entries.iter().map(|entry| &*entry.name).zip(formats).collect();
        write_json(&output.join("config.json"), &self.config(&modules))?;
        for name in COMPANIONS.into_iter().filter(|name| self.folder.join(name).is_file()) {
            // Unlike a copy, this does not take over the permissions of a cache.
            let copied =
                fs::read(self.folder.join(name)).and_then(|b| fs::write(output.join(name), b));
            copied.map_err(|error| BackendError(format!("cannot copy {name}: {error}")))?;
        }
        let record = Record {
            version: record::VERSION,
            source: origin.to_owned(),
            bits_per_weight: 8.0 * layer_bytes as f64 / self.layer_size().1 as f64,
            weight_bytes,
            matrices: entries,
        };
        write_json(&output.join(record::FILE), &record)?;
        Ok(record)
    }

    /// The tables, routers, norms and biases, in the type that they have unless all is to be BF16.
    fn add_the_rest(&self, shards: &mut Shards) -> Result<()> {
        let modules = self.weights.modules();
        let unpacked = |matrix| match self.format {
            Format::Bf16 => Matrix::convert(&matrix, Format::Bf16),
            _ => matrix,
        };
        let tables = [self.weights.embedding()].into_iter().chain(self.weights.head());
        for module in tables.chain(modules.kept()) {
            let matrix = unpacked(self.weights.stored(&module)?);
            compressed::add(shards, &module, &matrix, matrix.format())?;
        }
        for vector in modules.vectors() {
            let values = unpacked(self.weights.stored_vector(&vector)?);
            let dtype = compressed::dtype(values.format());
            shards.add(vector.name, dtype, &vector.dims, values.codes().to_vec())?;
        }
        self.beside_text()
            .try_for_each(|it| shards.add(it.name.into(), it.dtype, it.dims, it.bytes.into()))
    }

    /// The other parts of a model that has a text model in it. They are copied as they are.
    fn beside_text(&self) -> impl Iterator<Item = Tensor<'_>> {
        let wrapper =
            self.weights.checkpoint.iter().filter(|_| self.config.contains_key("text_config"));
        wrapper.flat_map(|it| it.tensors()).filter(|it| is_outside(self.weights.modules(), it.name))
    }

    fn config(&self, modules: &[(&str, Format)]) -> Value {
        let all = self.weights.modules();
        let plain = all.kept().filter(|it| it.role != Role::LayerEmbedding).chain([all.head()]);
        // Other tools take these for linear modules too.
        let gates = all.vectors().into_iter().filter(|it| it.dims.len() == 2).map(|it| it.name);
        let others =
            self.beside_text().filter(|it| it.dims.len() == 2).map(|it| it.name.to_owned());
        let others =
            gates.chain(others).filter_map(|it| Some(it.strip_suffix(".weight")?.to_owned()));
        let quantization = compressed::config(modules, plain.map(|it| it.name).chain(others));

        let mut config = self.config.clone();
        self.update(&mut config);
        if let Some(Value::Object(text)) = config.get_mut("text_config") {
            self.update(text);
        }
        config.extend(quantization.map(|it| ("quantization_config".into(), it)));
        config.into()
    }

    /// Changes the keys that no longer describe the tensors.
    fn update(&self, config: &mut Map<String, Value>) {
        config.shift_remove("compression_config");
        config.shift_remove("quantization_config");
        if self.weights.head().is_some() {
            config.entry("tie_word_embeddings").and_modify(|tied| *tied = false.into());
        }
        for key in ["dtype", "torch_dtype"].into_iter().filter(|_| self.format == Format::Bf16) {
            config.entry(key).and_modify(|dtype| *dtype = "bfloat16".into());
        }
    }
}
