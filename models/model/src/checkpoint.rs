//! Finds tensors in memory-mapped safetensors files, single or sharded.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::{BackendError, Format, Matrix, Result};

struct Entry {
    shard: usize,
    dtype: Dtype,
    dims: Vec<usize>,
    bytes: Range<usize>,
}

/// A tensor as it is stored.
pub(crate) struct Tensor<'a> {
    folder: &'a Path,
    pub(crate) name: &'a str,
    pub(crate) dtype: Dtype,
    pub(crate) dims: &'a [usize],
    pub(crate) bytes: &'a [u8],
}

impl<'a> Tensor<'a> {
    pub(crate) fn error(&self, cause: impl Display) -> BackendError {
        tensor_error(self.folder, self.name, cause)
    }

    pub(crate) fn expect(&self, dims: &[usize]) -> Result<&Self> {
        match self.dims == dims {
            true => Ok(self),
            false => {
                Err(self.error(format!("is {:?}, but config.json implies {dims:?}", self.dims)))
            }
        }
    }

    pub(crate) fn float_format(&self) -> Result<Format> {
        match self.dtype {
            Dtype::F32 => Ok(Format::F32),
            Dtype::F16 => Ok(Format::F16),
            Dtype::BF16 => Ok(Format::Bf16),
            other => Err(self.error(format!("is {other}, which is not supported there"))),
        }
    }

    /// Its values, if it is not quantized.
    pub(crate) fn as_row(&self) -> Result<Matrix<'a>> {
        match self.dims.iter().product() {
            0 => Err(self.error("is empty")),
            len => Ok(Matrix::plain(1, len, self.float_format()?, self.bytes)),
        }
    }
}

fn tensor_error(folder: &Path, name: &str, cause: impl Display) -> BackendError {
    BackendError(format!("{}: tensor `{name}` {cause}", folder.display()))
}

pub(crate) struct Checkpoint {
    folder: PathBuf,
    shards: Vec<Mmap>,
    entries: BTreeMap<String, Entry>,
}

impl Checkpoint {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let mut checkpoint =
            Self { folder: folder.to_owned(), shards: Vec::new(), entries: BTreeMap::new() };
        for name in terrace_spec::weight_files(folder).map_err(BackendError::new)? {
            let path = folder.join(name);
            let failed = |cause| BackendError(format!("{}: {cause}", path.display()));
            checkpoint.add_shard(&path).map_err(failed)?;
        }
        Ok(checkpoint)
    }

    pub(crate) fn tensor(&self, name: &str) -> Result<Tensor<'_>> {
        let found = self.entries.get_key_value(name);
        let (name, Entry { shard, dtype, dims, bytes }) =
            found.ok_or_else(|| tensor_error(&self.folder, name, "is missing"))?;
        let bytes = &self.shards[*shard][bytes.clone()];
        Ok(Tensor { folder: &self.folder, name, dtype: *dtype, dims, bytes })
    }

    /// All tensors, in the order of their names.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        self.entries.keys().map(|name| self.tensor(name).expect("it is listed"))
    }

    /// Unmaps the pages that were read, so that they do not count as our memory beside their
    /// packed copies.
    pub(crate) fn release_pages(&self) {
        #[cfg(unix)]
        for shard in &self.shards {
            // SAFETY: the mapping is read-only, so a later access reads the same bytes again.
            let _ = unsafe { shard.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }

    fn add_shard(&mut self, path: &Path) -> std::result::Result<(), String> {
        let file = File::open(path).map_err(|error| error.to_string())?;
        // SAFETY: sound unless the file is changed while the model loads; it is unmapped after.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| error.to_string())?;
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|error| match error {
            SafeTensorError::MetadataIncompleteBuffer
            | SafeTensorError::HeaderTooSmall
            | SafeTensorError::InvalidHeaderLength => {
                format!("truncated or damaged: its {} bytes do not match its header", map.len())
            }
            other => format!("not a safetensors file: {other}"),
        })?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let shard = self.shards.len();
            self.entries
                .insert(name, Entry { shard, dtype: info.dtype, dims: info.shape.clone(), bytes });
        }
        self.shards.push(map);
        Ok(())
    }
}
