// The part of the simulated device that Python cannot supply: the hooks through which a CPU-only torch learns that it
// has a CUDA device, that device's memory, and SDPA's choice of kernel. It must be loaded before `import torch`, which
// asks for the hooks once and remembers the answer.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <unordered_set>

namespace {

using at::Tensor;
const at::Device kDevice(at::kCUDA, 0);

// Device memory is host memory under another label: each allocation's context is the CPU storage that holds its bytes.
class DeviceMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return adopt(c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true));
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  static c10::DataPtr adopt(const c10::Storage& host) {
    auto* block = new Block{host, static_cast<int64_t>(host.nbytes())};
    std::lock_guard lock(mutex_);
    allocated_ += block->bytes;
    peak_ = std::max(peak_, allocated_);
    return {host.mutable_data(), block, release, kDevice};
  }

  static const c10::Storage& backing(const c10::Storage& storage) {
    auto* block = storage.data_ptr().cast_context<Block>(release);
    TORCH_CHECK(block, "This tensor has no memory on the simulated device");
    return block->host;
  }

  // The bytes allocated now, and the most since the peak was last reset.
  static std::tuple<int64_t, int64_t> usage(bool reset_peak) {
    std::lock_guard lock(mutex_);
    if (reset_peak) {
      peak_ = allocated_;
    }
    return {allocated_, peak_};
  }

 private:
  struct Block {
    c10::Storage host;
    int64_t bytes;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    std::lock_guard lock(mutex_);
    allocated_ -= block->bytes;
  }

  static inline std::mutex mutex_;
  static inline int64_t allocated_ = 0;
  static inline int64_t peak_ = 0;
};

// Ordinary memory whose addresses are remembered, so that `is_pinned` has an answer.
class PinnedMemory final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(std::max<size_t>(bytes, 1));
    std::lock_guard lock(mutex_);
    addresses_.insert(data);
    return {data, data, release, at::Device(at::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  static bool holds(const void* data) {
    std::lock_guard lock(mutex_);
    return addresses_.contains(data);
  }

 private:
  static void release(void* data) {
    std::lock_guard lock(mutex_);
    addresses_.erase(data);
    c10::free_cpu(data);
  }

  static inline std::mutex mutex_;
  static inline std::unordered_set<const void*> addresses_;
};

DeviceMemory device_memory;
PinnedMemory pinned_memory;

// One device with one stream. Kernels finish before they return, so every event has already happened.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return at::kCUDA; }
  at::DeviceIndex deviceCount() const noexcept override { return 1; }
  at::Device getDevice() const override { return kDevice; }
  void setDevice(at::Device device) const override { TORCH_CHECK(device.index() <= 0, "invalid device ordinal"); }
  void uncheckedSetDevice(at::Device) const noexcept override {}
  at::Device exchangeDevice(at::Device device) const override {
    setDevice(device);
    return kDevice;
  }

  at::Stream getStream(at::Device) const override { return at::Stream(at::Stream::DEFAULT, kDevice); }
  at::Stream getDefaultStream(at::Device device) const override { return getStream(device); }
  at::Stream getNewStream(at::Device device, int) const override { return getStream(device); }
  at::Stream exchangeStream(at::Stream) const override { return getStream(kDevice); }
  bool queryStream(const at::Stream&) const override { return true; }
  void synchronizeStream(const at::Stream&) const override {}
  void synchronizeDevice(at::DeviceIndex) const override {}

  void record(void**, const at::Stream&, at::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const at::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};

// The CPU's engine, labelled as the device's.
struct DeviceGenerator final : at::CPUGeneratorImpl {
  DeviceGenerator() { device_ = kDevice; }
};

// An outline of SDPA's order on Hopper. The real rules also look at sizes, strides and library versions.
int64_t choose_sdpa_kernel(
    const Tensor& query,
    const Tensor& key,
    const Tensor& /*value*/,
    const std::optional<Tensor>& mask,
    double /*dropout*/,
    bool causal,
    std::optional<double> /*scale*/,
    bool enable_gqa) {
  const auto& settings = at::globalContext();
  const bool fits = query.dim() == 4 && query.scalar_type() != at::kDouble;
  const bool grouped = fits && query.sym_size(1) != key.sym_size(1);
  const bool fits_16_bit = fits && query.element_size() == 2 && (enable_gqa || !grouped);
  const bool masked = mask.has_value() && mask->defined();

  auto choice = at::SDPBackend::math;
  if (fits_16_bit && settings.userEnabledCuDNNSDP()) {
    choice = at::SDPBackend::cudnn_attention;
  } else if (
      fits_16_bit && settings.userEnabledFlashSDP() && !masked && (!causal || query.sym_size(2) == key.sym_size(2))) {
    choice = at::SDPBackend::flash_attention;
  } else if (fits && settings.userEnabledMemEfficientSDP() && !grouped) {
    choice = at::SDPBackend::efficient_attention;
  } else {
    TORCH_CHECK(settings.userEnabledMathSDP(), "No available kernel. Aborting execution.");
  }
  return static_cast<int64_t>(choice);
}

void copy_layout(const Tensor& from, const Tensor& to) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

Tensor view_on(c10::Storage storage, c10::DispatchKey backend, const Tensor& like) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend), like.dtype());
  copy_layout(like, view);
  return view;
}

Tensor host_view(const Tensor& tensor) {
  return view_on(DeviceMemory::backing(tensor.storage()), c10::DispatchKey::CPU, tensor);
}

Tensor device_view(const Tensor& host) {
  c10::Storage storage(
      c10::Storage::use_byte_size_t(),
      host.storage().nbytes(),
      DeviceMemory::adopt(host.storage()),
      &device_memory,
      /*resizable=*/true);
  return view_on(std::move(storage), c10::DispatchKey::CUDA, host);
}

// Brings a device tensor up to date after a kernel has resized its host view, which may have moved the bytes.
void follow_resize(const Tensor& tensor, const Tensor& host) {
  tensor.storage().set_data_ptr_noswap(DeviceMemory::adopt(host.storage()));
  tensor.storage().set_nbytes(host.storage().nbytes());
  copy_layout(host, tensor);
}

} // namespace

namespace at {

// torch looks its hooks up under this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override { return PinnedMemory::holds(data); }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<DeviceGenerator>(); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

} // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY(simulated_cuda, library) {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_sdpa_kernel);
  library.def("host_view", host_view);
  library.def("device_view", device_view);
  library.def("follow_resize", follow_resize);
  library.def("memory_usage", DeviceMemory::usage);
}
